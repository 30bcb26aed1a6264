"""North's kinds of layer, head shape, vocabulary and template in BF16, with text end to end.

On a Hopper GPU this covers FlashInfer, the decode thread and the megakernel behind one server.
"""

import json
import random
import re
import shutil
import signal
import statistics
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from support.checkpoints import small_checkpoint
from support.score_tokens import score_tokens
from support.servers import alive, run, serving, wait_until

SHAPE = {
    "vocab_size": 262_144,
    "hidden_size": 256,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "prefix_dense_intermediate_size": 256,
    "intermediate_size": 128,
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "eos_token_id": 255_001,
    "max_position_embeddings": 131_072,
}
# Prompt and output lengths. They cross pages (64) and the window (100), and end at different steps.
REQUESTS = [(1, 70), (30, 40), (63, 12), (65, 50), (99, 30), (129, 24), (200, 70)]
FLAGS = ["--dtype", "bfloat16", "--max-total-tokens", 131_072]
ENDLESS = {"max_new_tokens": 100_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("north")
    assert run("benchmark.stand_in", folder).returncode == 0
    source = small_checkpoint(**SHAPE)
    for shard in source.glob("*.safetensors"):
        tensors = {name: tensor.bfloat16() for name, tensor in load_file(shard).items()}
        save_file(tensors, folder / shard.name, {"format": "pt"})
    shutil.copy(source / "model.safetensors.index.json", folder)
    config = json.loads((source / "config.json").read_text()) | {"dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def server(folder, device, tmp_path_factory):
    log = tmp_path_factory.mktemp(device) / "log"
    with serving(folder, log, "--device", device, *FLAGS) as server:
        yield server


def test_the_back_end_follows_the_device(server, device):
    expected = {"cpu": "eager", "cuda": "megakernel"}[device]
    assert server.get("/server_info").json()["decode_backend"] == expected


def test_a_grammar_starts_when_thinking_ends_beside_other_options(server, folder):
    def ask(thinks, **options):
        sampling = {"regex": "[a-c]{12}", "sampling_seed": 0, "max_new_tokens": 60} | options
        return server.generate(input_ids=[5, 6], sampling_params=sampling, require_reasoning=thinks)

    # Token 700 leads until its penalty has grown enough, and then the thinking ends.
    end = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id("<|END_THINKING|>")
    script = {"logit_bias": {700: 130, end: 100}, "frequency_penalty": 2, "temperature": 0}
    with ThreadPoolExecutor() as pool:
        direct = pool.submit(ask, False)
        thoughtful = ask(True, **script)
    assert re.fullmatch("[a-c]{12}", direct.result()["text"])
    assert direct.result()["meta_info"]["reasoning_tokens"] == 0
    thought = thoughtful["output_ids"].index(end)
    assert set(thoughtful["output_ids"][:thought]) == {700}
    assert re.fullmatch(r".*<\|END_THINKING\|>[a-c]{12}", thoughtful["text"])
    assert thoughtful["meta_info"]["reasoning_tokens"] == thought + 1


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "g"}}])
def test_random_weights_make_a_forced_tool_call(server, choice):
    schema = {"type": "object", "properties": {"x": {"enum": [1, 2]}}, "required": ["x"]}
    answer = server.client().chat.completions.create(
        model="north",
        messages=[{"role": "user", "content": "Go."}],
        tools=[{"type": "function", "function": {"name": n, "parameters": schema}} for n in "fg"],
        tool_choice=choice,
        parallel_tool_calls=False,
        seed=0,
        max_tokens=400,
        extra_body={"chat_template_kwargs": {"reasoning": False}},
    )
    assert answer.choices[0].finish_reason == "tool_calls"
    [call] = answer.choices[0].message.tool_calls
    assert call.function.name in ("fg" if choice == "required" else "g")
    assert json.loads(call.function.arguments)["x"] in (1, 2)


def test_ragged_requests_cold_and_cached_beside_an_abort(server, folder, device):
    prompts = [random.Random(n).choices(range(262_144), k=n) for n, _ in REQUESTS]

    def generate(index, seed):
        sampling = {"max_new_tokens": REQUESTS[index][1], "ignore_eos": True, "sampling_seed": seed}
        return server.generate(
            input_ids=prompts[index], sampling_params=sampling, return_logprob=True
        )

    server.flush()
    # It holds the batch's first row, so the others move when it leaves.
    doomed = server.events(input_ids=[7] * 10, rid="doomed", sampling_params=ENDLESS)
    next(doomed)
    with ThreadPoolExecutor(len(prompts)) as pool:
        pending = [pool.submit(generate, index, index) for index in range(len(prompts))]
        pending[2].result()
        server.post("/abort_request", {"rid": "doomed"})
        cold = [answer.result() for answer in pending]
        warm = list(pool.map(lambda index: generate(index, 100 + index), range(len(prompts))))
    *_, last = doomed
    assert last["meta_info"]["finish_reason"]["type"] == "abort"
    assert [answer["meta_info"]["cached_tokens"] for answer in cold] == [0] * len(prompts)
    assert [answer["meta_info"]["cached_tokens"] for answer in warm] == [0, 0, 0, 64, 64, 128, 192]
    assert [len(answer["output_ids"]) for answer in cold + warm] == [n for _, n in REQUESTS] * 2
    wait_until(lambda: server.load()["num_used_tokens"] == 0)

    sequences = [p + a["output_ids"] for p, a in zip(prompts * 2, cold + warm, strict=True)]
    scores = score_tokens(folder, sequences, device)
    ours, theirs = [], []
    for answer, exact, rounded in zip(cold + warm, *scores.values(), strict=True):
        served = [logprob for logprob, _, _ in answer["meta_info"]["output_token_logprobs"]]
        exact, rounded = exact[-len(served) :], rounded[-len(served) :]
        ours.append([abs(a - b) for a, b in zip(served, exact, strict=True)])
        theirs += [abs(a - b) for a, b in zip(rounded, exact, strict=True)]
    # Rounding flips a few experts, each with a large error, so the medians are the sharper test.
    everything = [error for errors in ours for error in errors]
    for average in (statistics.median, statistics.mean):
        print(f"{average.__name__}: {average(everything):.4f}, transformers {average(theirs):.4f}")
        assert average(everything) < 2 * average(theirs)
    assert max(map(statistics.median, ours)) < 5 * statistics.median(theirs)


def test_a_streamed_chat_is_the_text_of_its_tokens(server, folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    messages = [{"role": "user", "content": "Grüße! Write a haiku."}]
    chat = {"model": "any", "messages": messages, "seed": 3, "max_tokens": 30}
    prompt = server.post("/v1/tokenize", {"model": "any", "messages": messages}).json()["tokens"]
    assert prompt[:2] == [2, 255_000]
    assert tokenizer.decode(prompt).endswith("haiku.<|END_TEXT|><|START_THINKING|>")

    server.flush()
    chunks = server.client().chat.completions.create(stream=True, **chat)
    text = "".join(chunk.choices[0].delta.reasoning_content or "" for chunk in chunks)
    server.flush()
    # A chat takes its sampling defaults from generation_config.json.
    sampling = {"sampling_seed": 3, "max_new_tokens": 30, "temperature": 1.0, "top_p": 0.95}
    tokens = server.generate(input_ids=prompt, sampling_params=sampling)["output_ids"]
    assert len(tokens) == 30
    assert text == tokenizer.decode(tokens)


def test_without_thinking_a_chat_obeys_its_schema_and_its_tool_choice(server):
    colour = {"colour": {"enum": ["red", "green"]}}
    schema = {"type": "object", "properties": colour, "required": ["colour"]}
    schema["additionalProperties"] = False
    valid = [{"colour": "red"}, {"colour": "green"}]
    chat = {"model": "any", "messages": [{"role": "user", "content": "Pick one."}], "seed": 0}
    chat |= {"max_tokens": 500, "extra_body": {"chat_template_kwargs": {"reasoning": False}}}
    create = server.client().chat.completions.create

    wanted = {"type": "json_schema", "json_schema": {"name": "pick", "schema": schema}}
    assert json.loads(create(response_format=wanted, **chat).choices[0].message.content) in valid

    tools = [{"type": "function", "function": {"name": n, "parameters": schema}} for n in "ab"]
    named = {"type": "function", "function": {"name": "b"}}
    (choice,) = create(tools=tools, tool_choice=named, **chat).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "b")
    assert json.loads(call.function.arguments) in valid


@pytest.mark.gpu
def test_the_server_exits_when_its_scheduler_dies_on_the_gpu(folder, tmp_path):
    with serving(folder, tmp_path / "log", "--device", "cuda", *FLAGS) as server:
        children = psutil.Process(server.process.pid).children()
        (scheduler,) = [child for child in children if "sglang::scheduler" in child.cmdline()[0]]
        scheduler.send_signal(signal.SIGKILL)
        assert server.process.wait(120) != 0
        wait_until(lambda: not alive(children))
