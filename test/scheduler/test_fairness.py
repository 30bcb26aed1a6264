"""How prefill and decode share the device, on a clock that only the toy model moves."""

from itertools import pairwise

import pytest

from support.toy_scheduler import Bench, random_tokens


def seconds_like_north(chunks):
    """A fixed cost, and a cost for each token that grows with its position."""
    work = sum(len(chunk.tokens) * (1 + (chunk.start + chunk.end) / 8000) for chunk in chunks)
    return 0.02 + 2e-5 * work


def long_prefill_beside_a_stream():
    bench = Bench(full=1000, sliding=200, chunk=8192)
    bench.prefill_seconds = seconds_like_north
    stream = bench.submit([1], max_new_tokens=10_000)
    bench.scheduler.step()
    return bench, bench.answers[stream], bench.answers[bench.submit(random_tokens(40_000, seed=0))]


def test_a_stream_goes_on_during_a_long_prefill():
    bench, stream, long = long_prefill_beside_a_stream()
    bench.run_until(lambda: long.finish)
    assert 0.08 < max(later - earlier for earlier, later in pairwise(stream.times)) < 0.15
    assert 0.25 < len(stream.tokens) * bench.STEP_SECONDS / bench.now < 0.35


def test_a_short_request_does_not_wait_for_a_long_one():
    bench, _, long = long_prefill_beside_a_stream()
    bench.run_until(lambda: bench.now > 1)
    arrival = bench.now
    assert bench.generate(random_tokens(100, seed=1)).times[0] - arrival < 0.2
    assert not long.outputs


def test_prompts_are_batched_into_whole_chunks_when_nothing_decodes():
    bench = Bench(chunk=256)
    for length in (100, 60, 400):
        bench.submit(random_tokens(length, seed=length), max_new_tokens=0)
    bench.drain()
    assert bench.forward.prefilled == [[(0, 60), (0, 100), (0, 96)], [(96, 352)], [(352, 400)]]


def test_a_warm_prompt_is_admitted_before_a_long_cold_one():
    bench = Bench(full=200, rows=1, chunk=4096)
    warm = random_tokens(5000, seed=0)
    bench.generate(warm)
    cold, later = bench.submit(random_tokens(3000, seed=1)), bench.submit([*warm, 1])
    bench.drain()
    assert bench.answers[later].times[0] < bench.answers[cold].times[0]


@pytest.mark.parametrize("twins", [1, 200])
def test_samples_that_wait_for_their_twin_hold_nobody_up(twins):
    bench = Bench(full=200, chunk=64)
    bench.prefill_seconds = lambda chunks: 1.0
    prompt = random_tokens(4000, seed=0)
    samples = [bench.submit(prompt, 1) for _ in range(1 + twins)]
    bench.run_until(lambda: bench.now > 15)  # They are overdue by now.
    assert bench.generate([1, 2, 3], 1).times[0] < 18
    bench.scheduler.abort(samples.pop(0))
    bench.drain()
    assert bench.check(samples[-1]).cached_tokens > 0
    assert (
        sum(end - start for chunk in bench.forward.prefilled for start, end in chunk)
        < 4100 + 64 * twins
    )


@pytest.mark.parametrize(("full", "new_tokens"), [(20, 20), (100, 0)], ids=["pages", "chunks"])
def test_a_long_prompt_does_not_starve_behind_short_ones(full, new_tokens):
    bench = Bench(full=full, chunk=64, rows=8)

    def keep_short_ones_coming():
        while bench.scheduler.stats().waiting < 4:
            bench.submit(random_tokens(64, seed=len(bench.params)), new_tokens)
        return bench.now

    bench.run_until(lambda: keep_short_ones_coming() > 0.1)
    long = bench.submit(random_tokens(1200, seed=0))
    bench.run_until(lambda: keep_short_ones_coming() > 15 or bench.answers[long].finish)
    assert len(bench.check(long).tokens) == 4


@pytest.mark.parametrize("sliding", [100, 20], ids=["ample", "short of sliding pages"])
@pytest.mark.parametrize("run_ahead", [None, 1])
def test_steady_decoding_never_parks(sliding, run_ahead):
    bench = Bench(full=100, sliding=sliding, chunk=2048, run_ahead=run_ahead)
    names = [bench.submit(random_tokens(300, seed), max_new_tokens=900) for seed in range(3)]
    bench.run_until(lambda: all(bench.answers[name].tokens for name in names))
    resumes = len(bench.decoder.batch_sizes)
    bench.run_until(lambda: any(bench.answers[name].finish for name in names))
    assert len(bench.decoder.batch_sizes) == resumes
    bench.drain()
    assert [bench.check(name).retractions for name in names] == [0, 0, 0]
