"""Conversations that the device has no room for come back from host memory."""

import logging
import threading
from dataclasses import replace
from math import isnan

import pytest
import torch

from mk_frontend.messages import Aborted, Generate
from mk_frontend.options import Options
from mk_runtime.cache import host_pools
from mk_runtime.cache.groups import cache_groups
from mk_runtime.cache.host_pools import HostPools
from mk_runtime.cache.pools import KvPools
from mk_runtime.runner import host_memory
from support.checkpoints import small_checkpoint
from support.paged import north_spec
from support.scripted_link import serve
from support.slow_copies import SlowHostPools
from support.toy_scheduler import Bench, random_tokens

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# Widths that the megakernel takes, and heads for which FlashInfer's kernels are shared with North.
WIDTHS = {"hidden_size": 256, "head_dim": 128, "intermediate_size": 64}
WIDTHS |= {"prefix_dense_intermediate_size": 128}
ON_GPU = {"decode_backend": "megakernel", "json_model_override_args": WIDTHS}


def evict(bench):
    bench.generate(random_tokens(bench.scheduler.max_context - 1, seed=len(bench.params)), 1)
    bench.drain()


def swapped_out(length=700, new_tokens=100, window=100, **options):
    bench = Bench(full=16, sliding=12, window=window, host=(80, 60))
    prompt = random_tokens(length, seed=1000)
    answer = bench.generate(prompt, new_tokens, **options)
    evict(bench)
    return bench, prompt, answer.tokens


@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize(
    ("kept", "cached"),
    [(805, 768), (705, 704), (690, 640)],
    ids=["with the answer", "without it", "diverging before the prompt's last page edge"],
)
def test_a_next_turn_is_as_warm_as_if_it_had_never_left(window, kept, cached):
    bench, prompt, answer = swapped_out(705, window=window)
    turn = bench.generate([*(prompt + answer)[:kept], *random_tokens(30, seed=5)])
    assert (turn.cached_tokens, turn.restored_tokens) == (cached, cached)


def test_prefill_begins_while_the_late_layers_are_still_coming():
    bench, prompt, _ = swapped_out()
    hidden, lacking = bench.forward.hidden, []

    def watched(chunks, halfway):
        last_cached = [table[chunks[0].start // 64 - 1] for table in chunks[0].pages]
        lacking.append(
            [isnan(kv[page, 0]) for kv, page in zip(bench.forward._kv, last_cached, strict=True)]
        )
        return hidden(chunks, halfway)

    bench.forward.hidden = watched
    assert bench.generate(prompt).restored_tokens == 640
    assert lacking == [[False, True]]


def test_a_system_prompt_comes_back_for_a_new_conversation():
    bench, prompt, _ = swapped_out(system_tokens=330)
    assert bench.generate(prompt[:330] + random_tokens(50, seed=5)).restored_tokens == 320


def test_another_namespace_and_a_flushed_cache_get_nothing():
    bench, prompt, _ = swapped_out(cache_namespace="mine")
    assert bench.generate(prompt[:-1], cache_namespace="yours").cached_tokens == 0
    assert bench.generate(prompt, cache_namespace="mine").restored_tokens == 640
    assert bench.scheduler.flush_cache() is None
    assert bench.generate(prompt, cache_namespace="mine").cached_tokens == 0


def test_only_new_pages_are_written_through():
    bench = Bench(full=64, host=(80, 60))
    prompt = random_tokens(1000, seed=0)
    for turn in range(1, 6):
        prompt = prompt + bench.generate(prompt, 30).tokens + random_tokens(170, turn)
    bench.drain()
    assert bench.host_pools.pages_copied == {"to host": (len(prompt) - 171) // 64, "to device": 0}


def test_a_lost_window_comes_back_without_the_pages_before_it():
    bench = Bench(full=100, sliding=8, host=(200, 60))
    prompt = random_tokens(2000, seed=0)
    for each in prompt, random_tokens(1000, seed=1), random_tokens(1000, seed=2):
        bench.generate(each)
        bench.drain()
    turn = bench.generate([*prompt, 1])
    assert (turn.cached_tokens, bench.host_pools.pages_copied["to device"]) == (1984, 3)


@pytest.mark.parametrize("rows_are_taken", [False, True])
def test_others_decode_while_a_conversation_comes_back(rows_are_taken):
    bench = Bench(full=24, sliding=24, host=(80, 60), rows=1 if rows_are_taken else 2)
    prompt = random_tokens(700, seed=1000)
    bench.generate(prompt)
    evict(bench)
    bench.host_pools.seconds = lambda: 0.5
    stream = bench.answers[bench.submit([1], 200)]
    bench.run_until(lambda: stream.tokens)
    turn = bench.generate([*prompt, 1])
    assert turn.restored_tokens == 640
    assert max(b - a for a, b in zip(stream.times, stream.times[1:], strict=False)) < 0.02
    assert turn.times[0] < stream.times[-1] + 0.02


def test_a_request_that_is_aborted_in_mid_copy_ends_at_once_and_its_pages_still_arrive():
    bench, prompt, _ = swapped_out()
    name = bench.submit([*prompt, 1])
    bench.scheduler.step()
    bench.scheduler.abort(name)
    assert bench.answers[name].finish == Aborted()
    assert bench.host.busy
    bench.drain()
    turn = bench.generate([*prompt, 2])
    assert (turn.cached_tokens, turn.restored_tokens) == (640, 0)


def test_a_preempted_request_comes_back_through_the_host():
    bench = Bench(full=20, sliding=20, host=(80, 60))
    names = [bench.submit(random_tokens(300, seed), 900) for seed in range(2)]
    bench.drain()
    assert [bench.check(name).retractions for name in names] == [0, 1]
    assert sum(end - start for chunk in bench.forward.prefilled for start, end in chunk) < 600 + 65


def test_more_agents_than_fit_take_turns():
    """The longest conversation must not always win, and none may be swapped out in mid-turn."""
    bench = Bench(full=150, sliding=40, chunk=4096, rows=8, host=(500, 200))
    prompts = [random_tokens(3500 + 100 * agent, seed=agent) for agent in range(6)]
    for prompt in prompts:
        bench.generate(prompt, 1)
    names, turns = [bench.submit(prompt, 60) for prompt in prompts], [0] * len(prompts)
    while sum(turns) < 24:
        bench.run_until(lambda: any(bench.answers[name].finish for name in names))
        for agent, name in enumerate(names):
            if (answer := bench.answers[name]).finish:
                assert answer.retractions == 0
                assert answer.cached_tokens > len(prompts[agent]) - 128
                prompts[agent] = prompts[agent] + answer.tokens[:30]
                names[agent], turns[agent] = bench.submit(prompts[agent], 60), turns[agent] + 1
    assert max(turns) - min(turns) <= 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kv_cache_dtype", [None, "fp8_e4m3"])
def test_a_restored_turn_gives_the_bits_of_one_that_never_left(device, kv_cache_dtype):
    prompt, other = random_tokens(400, seed=0), random_tokens(630, seed=1)
    first = Generate("first", prompt, 1)
    turn = Generate("turn", [*prompt, 1, 2, 3], 20, temperature=1.0, logprobs=True, top_logprobs=3)
    flags = {"device": device, "max_total_tokens": 640, "kv_cache_dtype": kv_cache_dtype}
    flags |= {"load_format": "dummy", "hicache_ratio": 4, "max_running_requests": 1}
    options = Options(str(small_checkpoint()), **flags, **(ON_GPU if device == "cuda" else {}))
    never_left = replace(turn, id="never left", cache_namespace="other")
    rounds = [[replace(first, id="opening", cache_namespace="other")], [never_left]]
    outputs = serve(options, [*rounds, [first], [Generate("evicts", other, 1)], [turn]]).outputs
    assert [outputs[name].restored_tokens for name in ("never left", "turn")] == [0, 384]
    assert outputs["turn"].tokens == outputs["never left"].tokens
    assert outputs["turn"].logprobs == outputs["never left"].logprobs


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_pages_make_the_round_trip_across_slabs_and_runs(device, dtype, monkeypatch):
    pools = KvPools.allocate(north_spec(3), [40, 40], dtype, torch.device(device))
    monkeypatch.setattr(host_pools, "SLAB_BYTES", 7 * pools.groups[1].page_bytes)
    monkeypatch.setattr(host_pools, "LONGEST_COPY_BYTES", 3 * pools.groups[1].page_bytes)
    raw = [pool.view(torch.uint8).random_() for pool in pools.tensors]
    expected = [pool.clone() for pool in raw]
    host = grown(pools, [30, 30])
    out, on_host, back = [*range(2, 14), 17, 15], [30, *range(3, 16)], [*range(20, 33), 39]
    host.copy([list(zip(out, on_host, strict=True))] * 2, to_host=True).whole.result()
    host.copy([list(zip(back, on_host, strict=True))] * 2, to_host=False).whole.result()
    host.close()
    for found, wanted in zip(raw, expected, strict=True):
        wanted[:, :, back] = wanted[:, :, out]
        assert found.equal(wanted)


def grown(pools, capacity):
    if pools.tensors[0].is_cuda:
        torch.cuda.synchronize()
    host = HostPools(pools, capacity)
    for thread in threading.enumerate():
        if thread.name == "kv-pinning":
            thread.join()
    return host


def test_when_pinning_fails_the_log_says_so_and_the_rest_serves(monkeypatch, caplog):
    new_slab, made = HostPools._new_slab, []

    def only_four(self, pool, pages):
        if len(made) == 4:
            raise OSError("cudaErrorMemoryAllocation")
        made.append(pages)
        return new_slab(self, pool, pages)

    monkeypatch.setattr(HostPools, "_new_slab", only_four)
    monkeypatch.setattr(host_pools, "SLAB_BYTES", 10 * 2 * 64 * 8)
    monkeypatch.setattr(SlowHostPools, "copy", HostPools.copy)
    bench = Bench(full=8, sliding=8, host=(80, 80))
    assert "25% of its size, since pinning failed: cudaErrorMemoryAllocation" in caplog.text
    for _ in range(2):
        prompt = random_tokens(400, seed=1000)
        bench.generate(prompt)
        evict(bench)
        assert bench.generate(prompt).restored_tokens == 384
        assert bench.host.cache.capacity == [20, 20]
        assert bench.scheduler.flush_cache() is None
        bench.check_pages()


@pytest.mark.parametrize(
    ("flags", "on_gpu", "free_gb", "servers", "gigabytes"),
    [
        ({}, True, 100, 1, 20),
        ({}, True, 30, 1, 15),
        ({}, True, 100, 4, 12.5),
        ({}, False, 100, 1, None),
        ({"enable_hierarchical_cache": True}, False, 100, 1, 20),
        ({"disable_hierarchical_cache": True}, True, 100, 1, None),
        ({"disable_radix_cache": True}, True, 100, 1, None),
        ({"hicache_ratio": 7}, True, 100, 4, 70),
        ({"hicache_ratio": 7, "hicache_size": 5}, True, 100, 1, 5),
        ({"hicache_size": 500}, True, 100, 1, 90),
        ({"hicache_size": 1e-4}, True, 100, 1, None),
    ],
)
def test_its_size(flags, on_gpu, free_gb, servers, gigabytes, monkeypatch, tmp_path, caplog):
    for server in range(servers):
        (tmp_path / f"{host_memory.PREFIX}{server}").mkdir()
    monkeypatch.setattr(host_memory, "SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(host_memory, "free_bytes", lambda device: free_gb * 1e9)
    groups = cache_groups(north_spec(), torch.bfloat16)
    capacity = [int(5e9 / group.page_bytes) for group in groups]
    sizes = [group.page_bytes for group in groups]
    pages = host_memory.size_host_pools(Options("north", **flags), sizes, capacity, on_gpu)
    found = (
        pages and sum(n * group.page_bytes for n, group in zip(pages, groups, strict=True)) / 1e9
    )
    assert found == (gigabytes and pytest.approx(gigabytes, rel=0.002))
    is_lowered = flags.get("hicache_size") in (500, 1e-4)
    assert is_lowered == any(record.levelno == logging.WARNING for record in caplog.records)
