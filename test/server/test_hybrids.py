"""Small Qwen hybrids as released, with a vision tower and their real templates, behind a server."""

import json
import shutil

import pytest
import torch

from support.chat_families import FAMILIES
from support.checkpoints import block_fp8_checkpoints, reference_logprobs, small_checkpoint
from support.reference_process import run_without_sglang
from support.servers import serving

SCHEMA = {"type": "object", "properties": {"x": {"enum": [1, 2]}}, "required": ["x"]}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}]
ONE_TOKEN = {"max_new_tokens": 1}
SYSTEM = {"role": "system", "content": "Be brief. " * 30}


@pytest.fixture(scope="module", params=["qwen3.8", "qwen3.6"])
def folders(request):
    """The checkpoint to serve, one that transformers reads, and the family of its chats."""
    if request.param == "qwen3.8":
        return *[small_checkpoint("qwen3_5")] * 2, FAMILIES["qwen3.8"]
    return *block_fp8_checkpoints("qwen3_5_moe"), FAMILIES["qwen3.6"]


@pytest.fixture(scope="module")
def server(folders, tmp_path_factory):
    source, _, family = folders
    folder = shutil.copytree(source, tmp_path_factory.mktemp("hybrid") / "model")
    tokenizer = family.tokenizer()
    tokenizer.eos_token = "<|im_end|>"
    tokenizer.save_pretrained(folder)
    flags = ["--device", "cpu", "--speculative-algorithm", "NGRAM", "--max-mamba-cache-size", 24]
    with serving(folder, folder.parent / "log", *flags, "--hicache-ratio", 1) as server:
        yield server


def chat(server, messages, **options):
    options = {"max_tokens": 8, "seed": 0} | options
    return server.client().chat.completions.create(model="qwen", messages=messages, **options)


def test_the_server_says_what_fits_and_chooses_the_parsers(server):
    assert ", 24 recurrent states, context of" in server.log.read_text()
    info = server.get("/server_info").json()
    assert (info["reasoning_parser"], info["tool_call_parser"]) == ("qwen3", "qwen3_coder")
    assert (info["max_mamba_cache_size"], info["max_running_requests"]) == (24, 12)
    assert not info["disable_radix_cache"]
    assert not server.get("/model_info").json()["has_image_understanding"]


def test_samples_with_drafts_have_the_logprobs_of_transformers(server, folders):
    prompt = [*range(10, 150)]
    sampling = {"n": 2, "max_new_tokens": 70, "ignore_eos": True, "sampling_seed": 0}
    for answer in server.generate(input_ids=prompt, sampling_params=sampling, return_logprob=True):
        [expected] = reference_logprobs(folders[1], [prompt + answer["output_ids"]])
        found = torch.tensor([each[0] for each in answer["meta_info"]["output_token_logprobs"]])
        expected = expected[len(prompt) - 1 :][range(70), answer["output_ids"]]
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
        again = server.generate(input_ids=prompt + answer["output_ids"], sampling_params=ONE_TOKEN)
        assert again["meta_info"]["cached_tokens"] == 192


def test_an_agent_stays_warm_through_calls_and_a_new_message(server):
    messages, lengths = [SYSTEM, {"role": "user", "content": "Look around. " * 20}], []
    forced = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    forced["extra_body"] = {"chat_template_kwargs": {"enable_thinking": False}}
    for _ in range(3):
        answer = chat(server, messages, max_tokens=400, **forced)
        [call] = answer.choices[0].message.tool_calls
        assert json.loads(call.function.arguments)["x"] in (1, 2)
        if lengths:  # Random weights space their calls otherwise than the template does.
            assert answer.usage.prompt_tokens_details.cached_tokens > lengths[-1].prompt_tokens - 64
        lengths.append(answer.usage)
        messages.append(answer.choices[0].message.model_dump(exclude_none=True))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": "Nothing. " * 20})
    usage = chat(server, [*messages, {"role": "user", "content": "Go on."}], **forced).usage
    assert usage.prompt_tokens_details.cached_tokens > lengths[0].prompt_tokens - 64 - 20

    usage = chat(server, [SYSTEM, {"role": "user", "content": "Hello."}], **forced).usage
    assert usage.prompt_tokens_details.cached_tokens > usage.prompt_tokens - 128


def test_an_image_does_not_reach_the_model_as_one(server):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages = [{"role": "user", "content": [image]}]
    tokens = server.post("/tokenize", {"messages": messages}).json()["tokens"]
    prompt = server.post("/detokenize", {"tokens": tokens, "skip_special_tokens": False}).json()
    assert "<|image_pad|>" not in prompt["text"] and "image" in prompt["text"]
    assert chat(server, messages).usage.prompt_tokens == len(tokens)


def test_compare_agrees(server, folders):
    flags = ["--url", server.url, "--model-path", folders[1], "--new-tokens", 8]
    result = run_without_sglang("mk_runtime.compare", *flags)
    assert "PASS" in result.stdout, result.stdout + result.stderr
