"""The host tier and FP8 KV, as a client and an operator see them."""

import json
import re

import pytest

from support.faulty_server import write_model
from support.servers import run, serving, wait_until
from support.toy_scheduler import random_tokens

FLAGS = ["--device", "cpu", "--max-total-tokens", 1024, "--kv-cache-dtype", "fp8_e4m3"]
FLAGS += ["--enable-hierarchical-cache", "--hicache-ratio", 4, "--enable-metrics"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("model"))
    with serving(folder, folder / "log", *FLAGS, "--hicache-write-policy", "write_back") as server:
        yield server


def ask(server, prompt, **fields):
    return server.generate(input_ids=prompt, sampling_params={"max_new_tokens": 1}, **fields)


def metric(server, name):
    return float(re.search(rf"^{name}{{.*}} (\S+)$", server.get("/metrics").text, re.M)[1])


def test_the_log_and_the_server_info_say_what_it_holds(server):
    assert "KV for 1,024 tokens, a host cache of 4,096" in server.log.read_text()
    assert "Ignoring --hicache-write-policy" in server.log.read_text()
    info = server.get("/server_info").json()
    assert (info["host_kv_tokens"], info["kv_cache_dtype"]) == (4096, "fp8_e4m3")


def test_a_prompt_comes_back_within_its_salt_until_a_flush(server):
    server.flush()
    prompt = random_tokens(700, seed=0)
    ask(server, prompt, cache_salt="mine")
    assert ask(server, prompt, cache_salt="yours")["meta_info"]["cached_tokens"] == 0
    ask(server, random_tokens(1000, seed=1))
    meta = ask(server, prompt, cache_salt="mine")["meta_info"]
    assert (meta["cached_tokens"], meta["cached_tokens_details"]) == (
        640,
        {"device": 0, "host": 640},
    )
    assert re.findall('cache_source="(.*?)"', server.get("/metrics").text) == ["total"]
    wait_until(lambda: metric(server, "mk:host_cache_hit_rate") > 0)
    wait_until(lambda: metric(server, "sglang:hicache_host_used_tokens") == 640 + 640 + 960)
    assert metric(server, "sglang:hicache_host_total_tokens") == 4096

    server.flush()
    pages = server.get("/server_info").json()["internal_states"][0]["kv_pages"]
    assert pages["host_full"] == {"all": 64, "free": 64, "cached": 0}
    assert ask(server, prompt, cache_salt="mine")["meta_info"]["cached_tokens"] == 0


@pytest.mark.parametrize("manner", [[], ["--serial"]], ids=["together", "serial"])
def test_the_benchmark_finds_more_agents_than_fit_warm(server, manner):
    sizes = ["--system-tokens", 64, "--new-tokens", 70, "--output-tokens", 4, "--cold-tokens", 0]
    flags = ["--url", server.url, "--token-ids", "--cases", "4x500", "--turns", 2, *manner]
    finished = run("benchmark.agents", *flags, *sizes, "--tool-seconds", 0)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    row = json.loads(finished.stdout)
    assert (row["turns"], row["warm_turns"], row["mean_prompt_tokens"]) == (8, 8, 605)
