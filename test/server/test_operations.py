"""Metrics, the log, pausing, and SGLang's load client."""

import json
import math
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.servers import run_forked, wait_until

STORY = "Once upon a time"
ENDLESS = {"max_new_tokens": 4000, "ignore_eos": True, "temperature": 0}


def metric(server, name):
    families = text_string_to_metric_families(server.get("/metrics").text)
    return sum(each.value for family in families for each in family.samples if each.name == name)


def test_counters_add_up_to_the_usage(smol):
    names = ["prompt_tokens_total", "generation_tokens_total", "time_to_first_token_seconds_count"]
    before = [metric(smol, f"sglang:{name}") for name in names]
    smol.generate(input_ids=[5] * 9, sampling_params=ENDLESS | {"max_new_tokens": 4})
    after = [metric(smol, f"sglang:{name}") for name in names]
    assert [new - old for new, old in zip(after, before, strict=True)] == [9, 4, 1]


def test_gauges_and_the_log_follow_a_stream(smol):
    logged = len(smol.log.read_text())
    stream = smol.events(text=STORY, sampling_params=ENDLESS)
    next(stream)
    wait_until(lambda: metric(smol, "mk:decode_step_seconds") > 0)
    wait_until(lambda: metric(smol, "sglang:gen_throughput") > 0)
    assert metric(smol, "sglang:num_running_reqs") == 1
    assert metric(smol, "sglang:max_total_num_tokens") == 8192
    assert math.isnan(metric(smol, "mk:memory_limit_share"))
    wait_until(lambda: "Decode batch, #running-req: 1," in smol.log.read_text()[logged:])
    stream.close()
    wait_until(lambda: metric(smol, "sglang:num_running_reqs") == 0)


@pytest.mark.parametrize("mode", ["in_place", "retract", "abort"])
def test_pause_and_continue(smol, mode):
    sampling = ENDLESS | {"max_new_tokens": 60}
    stream = smol.events(text=STORY, sampling_params=sampling)
    next(stream)
    with ThreadPoolExecutor() as pool:
        assert smol.post("/pause_generation", {"mode": mode}).ok
        try:
            rest = pool.submit(list, stream)
            later = pool.submit(smol.generate, text=STORY, sampling_params=sampling)
            time.sleep(2)
            assert smol.post("/flush_cache").ok == (mode != "in_place")
            assert rest.done() == (mode == "abort")
            assert not later.done()
        finally:
            smol.post("/continue_generation", {})
        last, whole = rest.result()[-1], later.result()
    assert last["meta_info"]["num_retractions"] == (mode == "retract")
    if mode == "abort":
        assert last["meta_info"]["finish_reason"]["type"] == "abort"
    else:
        assert last["text"] == whole["text"]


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
