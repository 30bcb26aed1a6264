"""Pausing, and the measured speed of decoding."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from mk_frontend.messages import Aborted
from mk_runtime.errors import DeviceFault
from mk_runtime.models.bandwidth import step_bytes
from mk_runtime.models.config import spec_from_config
from mk_runtime.scheduler import step_timer
from mk_runtime.scheduler.stats import StatsCollector
from support.toy_scheduler import Bench

NORTH = spec_from_config(
    json.loads((Path(__file__).parents[1] / "data" / "north-mini-code.json").read_text())
)


def decoding(bench, *prompt_lengths):
    names = [bench.submit([1 + n % 5] * n, 100) for n in prompt_lengths]
    bench.run_until(lambda: all(len(bench.answers[name].tokens) > 3 for name in names))
    return names


@pytest.mark.parametrize("run_ahead", [None, 0])
@pytest.mark.parametrize("retract", [False, True])
def test_a_pause_does_not_change_the_answers(retract, run_ahead):
    bench = Bench(run_ahead=run_ahead)
    kept, dropped = decoding(bench, 150, 11)
    late = bench.submit([3] * 400)
    bench.scheduler.pause(retract)
    assert bench.scheduler.idle
    assert bench.decoder.parked
    assert (bench.scheduler.flush_cache() is None) == retract
    bench.scheduler.abort(dropped)
    assert bench.answers[dropped].finish == Aborted()

    bench.scheduler.unpause()
    bench.drain()
    assert bench.check(kept).retractions == retract
    bench.check(late)


@pytest.fixture
def bench(monkeypatch):
    bench = Bench()
    monkeypatch.setattr(step_timer, "time", SimpleNamespace(monotonic=lambda: bench.now))
    return bench


def test_step_time_leaves_out_prefill_and_idling(bench):
    stats = StatsCollector(bench.scheduler, NORTH, "CPU", None, bench.cache)
    bench.prefill_seconds = lambda chunks: 5.0
    bench.generate([1] * 10, 20)
    bench.now += 100
    load = stats.read()
    assert load.step_seconds == pytest.approx(Bench.STEP_SECONDS)
    assert load.limit_share is None
    assert stats.read().step_seconds is None


def test_pages_are_counted_as_free_or_cached_only_when_no_request_holds_them(bench):
    stats = StatsCollector(bench.scheduler, NORTH, "CPU", None, bench.cache)
    bench.generate([1] * 130)
    assert stats.read().pages == {
        "full": {"all": 64, "free": 62, "cached": 2},
        "sliding": {"all": 32, "free": 30, "cached": 2},
    }
    decoding(bench, 11)  # With its 100 new tokens, it holds two pages of each pool.
    assert stats.read().pages == {
        "full": {"all": 64, "free": 60, "cached": 2},
        "sliding": {"all": 32, "free": 28, "cached": 2},
    }


def test_a_decoder_that_falls_silent_is_a_fault(bench, monkeypatch):
    decoding(bench, 11)
    monkeypatch.setattr(bench.decoder, "poll", lambda timeout: [])
    with pytest.raises(DeviceFault, match="no token for 30 s"):
        bench.drain()


def test_the_share_of_the_limit_counts_the_experts_read_since_the_last_load(bench):
    usage = {2: (48, 48 * 8)}
    stats = StatsCollector(bench.scheduler, NORTH, "NVIDIA H100 80GB HBM3", usage.copy, bench.cache)
    names = decoding(bench, 100, 50)
    stats.read()
    lengths = [len(bench.params[name].prompt) + len(bench.answers[name].tokens) for name in names]
    for _ in range(10):
        bench.scheduler.step()
    usage[2] = (48 + 480, 48 * 8 + 480 * 15)
    least_seconds = step_bytes(NORTH, [length + 5 for length in lengths], 15, kv_bytes=8) / 3.35e12
    assert stats.read().limit_share == pytest.approx(least_seconds / Bench.STEP_SECONDS)
