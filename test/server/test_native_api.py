"""SGLang's own routes: bad requests, aborts and the control plane."""

import json

import pytest

from support.reference_process import run_without_sglang
from support.servers import run, wait_until

ENDLESS = {"max_new_tokens": 4000, "ignore_eos": True, "temperature": 0}
BAD_REQUESTS = [
    ({"input_ids": [1, -1]}, "input_ids"),
    ({"input_ids": [49152]}, "input_ids"),
    ({"input_ids": [[1], [2**40]]}, "input_ids"),
    ({"input_ids": []}, "input_ids"),
    ({"input_ids": [[1], []]}, "empty"),
    ({"input_ids": [1] * 8192}, "context length"),
    ({"text": ""}, "empty"),
    ({"text": []}, "text"),
    ({"text": "a", "input_ids": [1]}, "input_ids"),
    ({}, "text"),
    ({"text": "a", "rid": ""}, "rid"),
    ({"text": "a", "rid": "bystander"}, "bystander"),
    ({"text": "a", "return_logprob": True, "top_logprobs_num": -1}, "top_logprobs_num"),
    ({"text": "a", "return_logprob": True, "logprob_start_len": 2}, "logprob_start_len"),
    ({"text": "a", "return_logprob": True, "token_ids_logprob": [1] * 257}, "token_ids_logprob"),
    ({"text": "a", "return_logprob": True, "token_ids_logprob": [49152]}, "token_ids_logprob"),
    ({"text": ["a", "b"], "token_ids_logprob": [[1]]}, "token_ids_logprob"),
    ({"text": ["a", "b"], "return_logprob": [True]}, "return_logprob"),
    ({"text": ["a", "b"], "sampling_params": [{}]}, "sampling_params"),
    ({"text": "a", "sampling_params": [{}]}, "sampling_params"),
    ({"text": "a", "image_data": "picture.png"}, "image_data"),
    ({"text": "a", "lora_path": "adapter"}, "lora_path"),
    ({"text": "a", "return_hidden_states": True}, "return_hidden_states"),
    ({"text": "a", "session_params": {"id": "s"}}, "session_params"),
    *(
        ({"text": "a", "sampling_params": {name: value}}, name)
        for name, value in [
            ("n", 0),
            ("n", 10**9),
            ("temperature", -1),
            ("temperature", 1e300),
            ("temperature", "hot"),
            ("top_k", 0),
            ("min_p", 2),
            ("max_new_tokens", -1),
            ("max_new_tokens", 1.5),
            ("stop", ["x"] * 33),
            ("stop", "x" * 2000),
            ("stop_token_ids", list(range(65))),
            ("stop_regex", "("),
            ("regex", "a("),
            ("ebnf", "root ::= missing"),
            ("json_schema", "{"),
            ("structural_tag", "[]"),
            ("stop_regex", "(?<=a+)b"),
            ("stop_regex", "((a{999}){999}){999}|b"),
            ("logit_bias", {"a": 1}),
            ("logit_bias", {"49152": 1}),
            ("min_new_tokens", 129),
            ("frequency_penalty", 3),
            ("repetition_penalty", 1e-300),
            ("repetition_penalty", 0),
            ("beam_width", 2),
            ("temprature", 1),
            ("is_normalized", True),
        ]
    ),
]


def test_bad_requests_get_a_400_that_names_the_field_and_others_go_on(smol):
    bystander = smol.events(text="Count: 1, 2,", rid="bystander", sampling_params=ENDLESS)
    seen = len(next(bystander)["output_ids"])
    wrong = []
    for body, named in BAD_REQUESTS:
        for stream in (False, True):
            response = smol.post("/generate", body | {"stream": stream})
            if response.status_code != 400 or named not in response.text:
                wrong.append((str(body)[:100], stream, response.status_code, response.text[:200]))
    assert not wrong

    smol.post("/abort_request", {"rid": "bystander"})
    *_, last = bystander
    assert last["meta_info"]["finish_reason"]["type"] == "abort"
    assert len(last["output_ids"]) > seen


def test_null_and_neutral_values_mean_the_default(smol):
    greedy = {"temperature": 0, "max_new_tokens": 4}
    neutral = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "regex": "", "logit_bias": {}}
    nulls = dict.fromkeys(["n", "top_p", "top_k", "stop", "stop_token_ids", "json_schema"])
    expected = smol.generate(text="One, two,", sampling_params=greedy)["text"]
    for extra in (neutral, nulls, {"custom_params": {"note": 1}}):
        assert smol.generate(text="One, two,", sampling_params=greedy | extra)["text"] == expected


def test_hanging_up_frees_that_request_alone(smol):
    smol.flush()
    leaver = smol.events(text="a", rid="job-1", sampling_params=ENDLESS)
    samples = smol.events(text="b", sampling_params=ENDLESS | {"n": 3})
    stayer = smol.events(text="c", rid="job-10", sampling_params=ENDLESS)
    for stream in (leaver, samples, stayer):
        next(stream)
    wait_until(lambda: smol.load()["num_running_reqs"] == 5)
    assert smol.load()["num_used_tokens"] >= 5 * 64
    assert smol.get("/health").status_code == 200
    assert smol.post("/flush_cache").status_code == 400

    leaver.close()
    samples.close()
    wait_until(lambda: smol.load()["num_running_reqs"] == 1)
    smol.post("/abort_request", {"rid": "job-"})
    *_, last = stayer
    assert last["meta_info"]["finish_reason"]["type"] == "abort"
    wait_until(lambda: smol.load()["num_used_tokens"] == 0)


def test_cache_salt_keeps_prefixes_apart(smol):
    def cached(**salt):
        body = {"input_ids": list(range(100, 200)), "sampling_params": {"max_new_tokens": 0}}
        return smol.generate(**body, **salt)["meta_info"]["cached_tokens"]

    smol.flush()
    assert [cached(), cached(cache_salt="a"), cached(extra_key="a")] == [0, 0, 0]
    assert [cached(), cached(cache_salt="a"), cached(extra_key="a")] == [64, 64, 64]


@pytest.mark.parametrize(
    "route",
    [
        "/release_memory_occupation",
        "/slow_down",
        "/update_weight_version",
        "/start_expert_distribution_record",
        "/update_weights_from_disk",
        "/load_lora_adapter",
        "/v1/embeddings",
    ],
)
def test_other_routes_are_refused_by_name(smol, route):
    response = smol.post(route, {})
    assert response.status_code == 404
    assert route in response.json()["error"]["message"]


def test_responses_and_messages_give_the_chat_answer(smol):
    talk = {"model": smol.client().models.list().data[0].id, "temperature": 0}
    messages = [{"role": "user", "content": "What is the capital of France? One word."}]
    client = smol.client()
    text = client.chat.completions.create(messages=messages, **talk).choices[0].message.content
    assert "Paris" in text
    assert client.responses.create(input=messages, **talk).output_text == text
    reply = smol.post("/v1/messages", talk | {"messages": messages, "max_tokens": 100})
    assert reply.json()["content"][0]["text"] == text


def test_the_server_describes_itself(smol):
    assert smol.get("/health").status_code == 200
    info = smol.get("/server_info").json()
    expected = {
        "decode_backend": "eager",
        "device": "cpu",
        "dtype": "float32",
        "host": "127.0.0.1",
        "page_size": 64,
        "max_total_num_tokens": 8192,
    }
    assert {name: info[name] for name in expected} == expected
    assert smol.load()["max_total_num_tokens"] == 8192
    assert f"Ready at {smol.url}: eager decode on cpu, KV for 8,192 tokens" in smol.log.read_text()


def test_the_benchmark_command(smol, tmp_path):
    output = tmp_path / "rates.json"
    flags = ["--url", smol.url, "--cases", "1x32,1x300+2x70,1x8K", "--steps", 8, "--output", output]
    finished = run("benchmark.http_decode", *flags)
    assert finished.returncode == 1, finished.stderr
    results = json.loads(output.read_text())
    assert (results["card"], results["decode_backend"]) == ("CPU", "eager")
    *measured, too_long = results["rows"]
    assert "context length" in too_long["error"]
    for row, batch in zip(measured, (1, 3), strict=True):
        assert row["tokens_timed"] >= 8 * batch
        assert 0 < row["tokens_per_second"] < row["limit_tokens_per_second"]


def test_the_comparison_passes_on_real_weights(smol):
    finished = run_without_sglang("mk_runtime.compare", "--url", smol.url, "--new-tokens", 8)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "PASS: the tolerance for each mean is 0.001" in finished.stdout
