"""A small `cohere2_moe` checkpoint under `--skip-tokenizer-init`, against transformers."""

import random
import shutil
from pathlib import Path

import pytest
import requests
from safetensors.torch import load_file, save_file

from support.checkpoints import reference_greedy, reference_logprobs, small_checkpoint
from support.reference_process import run_without_sglang
from support.servers import serving

KEY = "test-key"
NEW_TOKENS = 40
# Around the edges of pages (64), of the window (100) and of prefill chunks (128).
PROMPTS = [random.Random(n).choices(range(512), k=n) for n in (1, 40, 64, 65, 99, 128, 330)]
SAMPLING = {"max_new_tokens": NEW_TOKENS, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    log = tmp_path_factory.mktemp("ids") / "log"
    flags = ["--skip-tokenizer-init", "--device", "cpu", "--dtype", "float32"]
    flags += ["--chunked-prefill-size", 128, "--context-length", 4096, "--tp-size", 1]
    with serving(small_checkpoint(), log, *flags, api_key=KEY) as server:
        yield server


def assert_logprobs(entries, rows, tokens):
    assert [token for _, token, _ in entries] == tokens
    expected = [row[token].item() for row, token in zip(rows, tokens, strict=True)]
    assert [logprob for logprob, _, _ in entries] == pytest.approx(expected, abs=1e-3)


def test_logprobs_across_page_edges_and_past_the_window(server):
    def generate(starts):
        return server.generate(
            input_ids=PROMPTS,
            sampling_params=SAMPLING | {"temperature": 1, "sampling_seed": 1},
            return_logprob=True,
            logprob_start_len=starts,
            top_logprobs_num=3,
        )

    server.flush()
    late = [max(len(prompt) - 5, 0) for prompt in PROMPTS]
    cold, warm = generate(0), generate(late)
    assert [answer["meta_info"]["cached_tokens"] for answer in cold] == [0] * len(PROMPTS)
    assert warm[-1]["meta_info"]["cached_tokens"] == 320

    sequences = [p + a["output_ids"] for p, a in zip(PROMPTS * 2, cold + warm, strict=True)]
    references = reference_logprobs(small_checkpoint(), sequences)
    starts = [0] * len(PROMPTS) + late
    for prompt, start, answer, rows in zip(
        PROMPTS * 2, starts, cold + warm, references, strict=True
    ):
        meta, last = answer["meta_info"], len(prompt) - 1
        first, *scored = meta["input_token_logprobs"]
        assert first == [None, prompt[start], None]
        assert_logprobs(scored, rows[start:last], prompt[start + 1 :])
        assert_logprobs(meta["output_token_logprobs"], rows[last:-1], answer["output_ids"])
        tops = meta["input_top_logprobs"][1:] + meta["output_top_logprobs"]
        for top, row in zip(tops, rows[start:-1], strict=True):
            assert [entry[0] for entry in top] == pytest.approx(row.topk(3)[0].tolist(), abs=1e-3)


def test_a_stream_of_token_ids(server):
    (expected,) = reference_greedy(small_checkpoint(), [PROMPTS[4]], NEW_TOKENS)
    events = list(
        server.events(input_ids=PROMPTS[4], sampling_params=SAMPLING | {"temperature": 0})
    )
    assert all(event["output_ids"] == expected[: len(event["output_ids"])] for event in events)
    assert events[-1]["output_ids"] == expected
    assert events[-1]["meta_info"]["finish_reason"] == {"type": "length", "length": NEW_TOKENS}


def test_the_context_length_bounds_a_request(server):
    answer = server.generate(input_ids=[5] * 4090, sampling_params={"ignore_eos": True})
    assert len(answer["output_ids"]) == 6
    response = server.post("/generate", {"input_ids": [5] * 4096})
    assert response.status_code == 400
    assert "maximum context length is 4096 tokens" in response.text


@pytest.mark.parametrize(
    "body", [{"text": "hello"}, {"input_ids": [5], "sampling_params": {"stop": "x"}}]
)
def test_text_needs_the_tokenizer(server, body):
    response = server.post("/generate", body)
    assert response.status_code == 400
    assert "skip_tokenizer_init" in response.text


def test_the_api_key_guards_all_but_health(server):
    for route in ("/generate", "/abort_request", "/flush_cache"):
        assert requests.post(server.url + route, json={}, timeout=60).status_code == 401
    assert requests.get(server.url + "/server_info", timeout=60).status_code == 401
    assert requests.get(server.url + "/health", timeout=60).status_code == 200
    assert KEY not in server.get("/server_info").text + server.log.read_text()


def test_the_comparison_tells_another_checkpoint_from_its_own(server, tmp_path):
    def compare(*flags):
        return run_without_sglang(
            "mk_runtime.compare", "--url", server.url, "--api-key", KEY, *flags
        )

    same = compare()
    assert same.returncode == 0, same.stdout + same.stderr
    assert "Prompts of 20, 63, 200, 300 tokens" in same.stdout

    other = Path(shutil.copytree(small_checkpoint(), tmp_path / "other"))
    for shard in other.glob("*.safetensors"):
        tensors = load_file(shard)
        if (name := "model.layers.3.self_attn.o_proj.weight") in tensors:
            save_file(tensors | {name: tensors[name] * 1.05}, shard, {"format": "pt"})
    changed = compare("--model-path", other)
    assert changed.returncode == 1
    assert "FAIL" in changed.stdout
