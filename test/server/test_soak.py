"""The soak passes on a sound server, and fails on each thing that it looks for."""

import dataclasses
import importlib
import json
import sys
from types import SimpleNamespace

import pytest

from support.faulty_server import faulty_server, write_model
from support.servers import REPOSITORY, run

MIB = 2**20


@pytest.fixture
def soak(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY)
    return importlib.import_module("benchmark.soak")


@pytest.fixture
def server(tmp_path):
    with faulty_server(write_model(tmp_path), "--max-total-tokens", 12_288) as server:
        yield server


def run_soak(server, *flags):
    finished = run("benchmark.soak", "--url", server.url, *flags)
    assert finished.stdout, finished.stderr
    return finished.returncode, json.loads(finished.stdout)


def test_a_sound_server_passes(server):
    # So short a run is all warm-up.
    status, report = run_soak(server, "--minutes", 0.2, "--growth-mib", 1000)
    assert (status, report["failures"]) == (0, [])
    assert len(report["memory_mib_by_third"]) == 4
    for pool in ("full", "sliding"):
        assert report["kv_pages"]["idle"][pool]["cached"] > 0


def test_a_leak_of_memory_and_of_pages_is_found(server, soak, monkeypatch, capsys):
    monkeypatch.setattr(soak, "SETTLE_SECONDS", 2)
    server.order("leaks")
    with pytest.raises(SystemExit, match="FAIL"):
        soak.main(["--url", server.url, "--minutes", "0.1", "--growth-mib", "1"])
    failures = " ".join(json.loads(capsys.readouterr().out)["failures"])
    assert "The memory of the scheduler grew" in failures
    assert "pages of the full pool are not free or cached" in failures


def test_failed_requests_are_found(server):
    server.order("kernel")
    status, report = run_soak(server, "--minutes", 5)
    assert status == 1
    assert "counter 3" in " ".join(report["failures"])


def native(reason, tokens, text="ab", logprob=-1.0, **finish):
    meta = {"id": "a", "finish_reason": reason and {"type": reason, **finish}}
    meta |= {"completion_tokens": tokens, "output_token_logprobs": [[logprob, 5, None]]}
    return [{"text": text, "meta_info": meta}]


@pytest.mark.parametrize(
    ("changes", "events", "complaint"),
    [
        ({}, native(None, 3), "ended with None"),
        ({}, native("abort", 3), "ended with abort"),
        ({"ending": "abort"}, native("abort", 3, status_code=500), "an error came"),
        ({}, native("length", 7), "7 tokens came, of 8"),
        ({"is_exact": True}, native("stop", 3), "ended with stop"),
        ({}, native("stop", 3, text="abc"), "breaks its grammar"),
        ({}, native("stop", 3, logprob=None), "logprob None"),
        ({"answers": 2}, native("stop", 3), "1 answers came, of 2"),
        ({"route": "v1/completions"}, [{"error": {"message": "No."}}], "an error came"),
        ({"route": "v1/messages"}, [{"type": "content_block_delta"}], "ended with content"),
    ],
)
def test_a_wrong_answer_is_found(soak, changes, events, complaint):
    job = soak.Job("generate", {}, "finish", 1, 1, answers=1, most_tokens=8, pattern="ab")
    soak.check(job, native("stop", 3))
    with pytest.raises(soak.BenchmarkError, match=complaint):
        soak.check(dataclasses.replace(job, **changes), events)


def test_requests_follow_from_the_seed_and_fit_the_context(soak):
    info = {"device": "cuda", "vocab_size": 99, "context_length": 300, "skip_tokenizer_init": True}
    scale = soak.Scale.of(info)
    one, same, other = (
        [soak.make_job(scale, "", seed, n) for n in range(300)] for seed in (1, 1, 2)
    )
    assert one == same != other
    assert all(0 < len(job.body["input_ids"]) < 300 - job.most_tokens for job in one)
    assert {job.ending for job in one} == {"finish", "abort", "disconnect"}


def test_the_gpus_memory_is_followed(soak, monkeypatch):
    used = iter([900 * MIB] * 3 + [1000 * MIB, 5000 * MIB, 1000 * MIB] + [1100 * MIB] * 3)
    nvml = SimpleNamespace(
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetMemoryInfo=lambda device: SimpleNamespace(used=next(used)),
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setattr("benchmark.soak_memory.server_processes", lambda pid: {})
    log = soak.MemoryLog(0, gpu=0)
    for _ in range(9):
        log.sample()
    assert log.thirds() == {"GPU": [900, 1000, 1100]}


def test_the_benchmark_of_large_requests_finds_a_stall(server, tmp_path):
    output = tmp_path / "rows.json"
    server.order("HTTP stall")
    flags = ["--url", server.url, "--output", output, "--only", "1.2 million"]
    finished = run("benchmark.large_requests", *flags)
    small, emoji = json.loads(output.read_text())
    assert (small["status"], emoji["status"]) == (200, 400)
    assert min(emoji["stall_ms"], emoji["gap_ms"]) > 400
    assert "FAIL" in finished.stderr
