"""SmolLM2's real weights, with an EAGLE head that has been trained for a few seconds."""

import json

import pytest

from server.test_speculation import ask
from support.reference_process import run_without_sglang
from support.servers import serving

FLAGS = ["--speculative-algorithm", "EAGLE", "--speculative-fixed-length"]
FLAGS += ["--max-total-tokens", 512, "--max-running-requests", 1, "--device", "cpu"]


@pytest.fixture(scope="module")
def head(smol_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("head")
    brief = ["--model-path", smol_folder, "--answers", 2, "--answer-tokens", 8, "--steps", 40]
    trained = run_without_sglang("benchmark.train_draft_head", folder, *brief)
    assert trained.returncode == 0, trained.stderr
    return folder


@pytest.fixture(scope="module")
def server(smol_folder, head, tmp_path_factory):
    log, flags = tmp_path_factory.mktemp("eagle") / "log", ["--speculative-draft-model", head]
    with serving(smol_folder, log, *FLAGS, *flags, module="support.drafting_server") as server:
        yield server


def test_a_request_with_a_real_grammar_gets_drafts_and_the_same_answer(smol, server):
    """At this temperature the noise decides, so even this head is often right."""
    options = {"regex": "[ a-z]+", "temperature": 50, "sampling_seed": 1, "max_new_tokens": 12}
    expected, answer = ask(smol, options), ask(server, options)
    assert answer["output_ids"] == expected["output_ids"]
    assert answer["meta_info"]["spec_num_correct_drafts"] > 0


def test_the_server_takes_the_steps_that_the_reference_predicts(server, head):
    brief = ["--url", server.url, "--head", head, "--questions", 1, "--tokens", 10]
    steps = json.loads(run_without_sglang("benchmark.draft_acceptance", *brief).stdout)["steps"]
    assert steps["server"] == steps["reference"] > 0
