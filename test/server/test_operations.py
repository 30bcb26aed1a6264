"""Metrics, the log, pausing, and SGLang's load client."""

import json
import math
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.faulty_server import write_model
from support.servers import run_forked, serving, wait_until

STORY = "Once upon a time"
ENDLESS = {"max_new_tokens": 60_000, "ignore_eos": True, "temperature": 0}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("operations"))
    flags = ["--device", "cpu", "--max-total-tokens", 65_536, "--enable-metrics"]
    with serving(folder, folder / "log", *flags) as server:
        yield server


def metric(server, name):
    families = text_string_to_metric_families(server.get("/metrics").text)
    return sum(each.value for family in families for each in family.samples if each.name == name)


def test_counters_add_up_to_the_usage(server):
    names = ["prompt_tokens_total", "generation_tokens_total", "time_to_first_token_seconds_count"]
    before = [metric(server, f"sglang:{name}") for name in names]
    server.generate(input_ids=[5] * 9, sampling_params=ENDLESS | {"max_new_tokens": 4})
    after = [metric(server, f"sglang:{name}") for name in names]
    assert [new - old for new, old in zip(after, before, strict=True)] == [9, 4, 1]


def test_gauges_and_the_log_follow_a_stream(server):
    logged = len(server.log.read_text())
    stream = server.events(text=STORY, sampling_params=ENDLESS)
    next(stream)
    wait_until(lambda: metric(server, "mk:decode_step_seconds") > 0)
    wait_until(lambda: metric(server, "sglang:gen_throughput") > 0)
    assert metric(server, "sglang:num_running_reqs") == 1
    assert metric(server, "sglang:max_total_num_tokens") == 65_536
    assert math.isnan(metric(server, "mk:memory_limit_share"))
    wait_until(lambda: "Decode batch, #running-req: 1," in server.log.read_text()[logged:])
    stream.close()
    wait_until(lambda: metric(server, "sglang:num_running_reqs") == 0)


@pytest.mark.parametrize("mode", ["in_place", "retract", "abort"])
def test_pause_and_continue(server, mode):
    def generate(tokens):
        return server.generate(text=STORY, sampling_params=ENDLESS | {"max_new_tokens": tokens})

    stream = server.events(text=STORY, rid="paused", sampling_params=ENDLESS)
    next(stream)
    with ThreadPoolExecutor() as pool:
        assert server.post("/pause_generation", {"mode": mode}).ok
        rest, later = pool.submit(list, stream), pool.submit(generate, 40)
        try:
            time.sleep(1)
            if mode == "in_place":
                assert not server.post("/flush_cache").ok
            else:
                server.flush()
            wait_until(lambda: rest.done() == (mode == "abort"))
            assert not later.done()
        finally:
            server.post("/continue_generation", {})
            later.result()
            server.post("/abort_request", {"rid": "paused"})
    last = rest.result()[-1]
    assert last["meta_info"]["finish_reason"]["type"] == "abort"
    assert last["meta_info"]["num_retractions"] == (mode == "retract")
    if mode != "abort":
        assert len(last["output_ids"]) >= 40
        assert last["output_ids"] == generate(len(last["output_ids"]))["output_ids"]


def test_sglangs_load_client(smol, smol_folder, tmp_path):
    flags = ["--backend", "sglang", "--base-url", smol.url, "--model", smol_folder]
    flags += ["--dataset-name", "random-ids", "--num-prompts", 4, "--random-range-ratio", 1]
    flags += ["--random-input-len", 16, "--random-output-len", 6]
    flags += ["--output-file", tmp_path / "result.jsonl"]
    finished = run_forked("sglang.benchmark.serving", *flags)
    assert finished.returncode == 0, finished.stderr
    result = json.loads((tmp_path / "result.jsonl").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (4, 24)
    assert result["server_info"]["decode_backend"] == "eager"
