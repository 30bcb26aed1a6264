"""SmolLM2's real weights with drafts: on the CPU in float32, and through the megakernel."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.servers import run, serving

FLAGS = ["--speculative-algorithm", "NGRAM", "--max-total-tokens", 8192]
# SmolLM2 goes on with get_f and get_g, so most drafts are right, and some are wrong part way.
CODE = "\n\n".join(f"def get_{name}(self):\n    return self._{name}" for name in "abcde")
GREEDY = {"temperature": 0, "max_new_tokens": 32}
OPTIONS = [
    {},
    {"stop": ["get_g(se"]},
    {"max_new_tokens": 11},
    {"frequency_penalty": 0.3, "repetition_penalty": 1.05},
    {"temperature": 0.7, "top_p": 0.9, "sampling_seed": 1},
    {"regex": r"\n\ndef get_[x-z]\(self\):\n    return self\._[x-z]"},
]


@pytest.fixture(scope="module")
def on_cpu(smol_folder, tmp_path_factory):
    log = tmp_path_factory.mktemp("cpu") / "log"
    flags = ["--device", "cpu", "--max-running-requests", 4, *FLAGS]
    with serving(smol_folder, log, *flags, module="support.drafting_server") as server:
        yield server


@pytest.fixture(scope="module")
def on_gpu(smol_folder, tmp_path_factory):
    log = tmp_path_factory.mktemp("gpu") / "log"
    flags = ["--decode-backend", "megakernel", *FLAGS]
    with serving(smol_folder, log, *flags, module="support.drafting_server") as server:
        yield server


def tokens_a_step(server):
    return server.get("/server_info").json()["internal_states"][0]["avg_spec_accept_length"]


def ask(server, options):
    asked = {"text": CODE, "sampling_params": GREEDY | options}
    return server.generate(**asked, return_logprob=True, top_logprobs_num=2)


def test_drafts_change_no_answer(smol, on_cpu):
    def logprobs(answer):
        meta = answer["meta_info"]
        tops = [entry for top in meta["output_top_logprobs"] for entry in top]
        return [logprob for logprob, _, _ in meta["output_token_logprobs"] + tops]

    alone = [ask(on_cpu, options) for options in OPTIONS]
    with ThreadPoolExecutor(len(OPTIONS)) as pool:
        plain = list(pool.map(ask, [smol] * len(OPTIONS), OPTIONS))
        together = list(pool.map(ask, [on_cpu] * len(OPTIONS), OPTIONS))
    for expected, answer in zip(plain * 2, alone + together, strict=True):
        assert (answer["text"], answer["output_ids"]) == (expected["text"], expected["output_ids"])
        assert answer["meta_info"]["finish_reason"] == expected["meta_info"]["finish_reason"]
        assert logprobs(answer) == pytest.approx(logprobs(expected), abs=1e-3)
    assert tokens_a_step(on_cpu) > 1.2


def test_meta_info_accounts_for_every_drafted_token(on_cpu):
    meta = ask(on_cpu, {})["meta_info"]
    steps, correct = meta["spec_verify_ct"], meta["spec_num_correct_drafts"]
    assert 1 + steps + correct == meta["completion_tokens"]
    assert sum(meta["spec_correct_drafts_histogram"]) == steps


def test_the_perplexity_benchmark(smol):
    report = json.loads(run("benchmark.perplexity", "--url", smol.url, "--pieces", 1).stdout)
    assert all(part["tokens"] > 500 and 2 < part["perplexity"] < 60 for part in report.values())


@pytest.mark.gpu
@pytest.mark.nvcc
def test_the_megakernel_drafts_edits(on_gpu):
    report = run("benchmark.edits", "--url", on_gpu.url)
    print(report.stdout, report.stderr)
    assert tokens_a_step(on_gpu) > 1.5
    assert re.fullmatch(OPTIONS[-1]["regex"], ask(on_gpu, OPTIONS[-1])["text"])


@pytest.mark.gpu
@pytest.mark.nvcc
def test_the_megakernel_answers_sensibly_and_as_transformers_does(on_gpu):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    answer = on_gpu.client().chat.completions.create(model="any", messages=question, temperature=0)
    assert "Paris" in answer.choices[0].message.content
    compared = run("mk_runtime.compare", "--url", on_gpu.url, "--dtype", "float32")
    print(compared.stdout)
    assert compared.returncode == 0, compared.stderr
