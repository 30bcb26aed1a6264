"""One server with the flags that change the model's config and its prefill."""

import json
import socket

import pytest

from support.checkpoints import reference_greedy, small_checkpoint
from support.servers import run_forked, serving

YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 8192}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--skip-tokenizer-init", "--device", "cpu", "--max-total-tokens", 16384]
    flags += ["--json-model-override-args", json.dumps({"rope_scaling": YARN})]
    flags += ["--chunked-prefill-size", -1, "--model-loader-extra-config", '{"num_threads": 8}']
    log = tmp_path_factory.mktemp("overrides") / "log"
    with serving(small_checkpoint("llama"), log, *flags) as server:
        yield server


def test_the_model_is_that_of_an_edited_config(server):
    prompt = list(range(4, 300))
    stored = reference_greedy(small_checkpoint("llama"), [prompt], 8)
    edited = reference_greedy(small_checkpoint("llama", rope_scaling=YARN), [prompt], 8)
    sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
    served = server.generate(input_ids=prompt, sampling_params=sampling)["output_ids"]
    assert [served] == edited != stored


def test_a_prompt_past_the_stored_context_is_served_in_one_chunk(server):
    info = server.get("/server_info").json()
    assert (info["context_length"], info["chunked_prefill_size"]) == (16384, 16384)
    answer = server.generate(input_ids=[5] * 8200, sampling_params={"max_new_tokens": 1})
    assert answer["meta_info"]["prompt_tokens"] == 8200


def test_compare_applies_the_overrides_and_passes_by_the_proxy(server, monkeypatch):
    with socket.socket() as closed:  # Bound but not listening, so it refuses every connection.
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        finished = run_forked("mk_runtime.compare", "--url", server.url, "--new-tokens", 4)
    assert finished.returncode == 0, finished.stdout + finished.stderr
