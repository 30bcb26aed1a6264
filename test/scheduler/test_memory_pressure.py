"""Admission, preemption, aborts and failures, under pools that are too small for everyone."""

import pytest

from mk_frontend.messages import Aborted, Failed, ReachedLength, Rejected, SchedulerStats
from support.toy_scheduler import POISON, Bench, random_tokens


def test_admission_does_not_reserve_max_new_tokens():
    bench = Bench(full=16)
    for seed in range(4):
        bench.submit(random_tokens(50, seed), max_new_tokens=32_000)
    bench.scheduler.step()
    assert bench.decoder.batch_sizes == [4]


def test_requests_past_the_batch_size_queue():
    bench = Bench(rows=3)
    names = [bench.submit([seed], max_new_tokens=10) for seed in range(8)]
    bench.scheduler.step()
    assert bench.scheduler.stats() == SchedulerStats(
        running=3, waiting=5, used_tokens=192, waiting_tokens=5
    )
    bench.drain()
    assert max(bench.decoder.batch_sizes) == 3
    assert all(bench.check(name).finish == ReachedLength() for name in names)
    assert bench.scheduler.stats() == SchedulerStats()


@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize("run_ahead", [None, 1])
def test_preemption_loses_and_repeats_nothing(reuse, run_ahead):
    bench = Bench(full=12, reuse=reuse, run_ahead=run_ahead)
    options = {"temperature": 1.0, "prompt_logprobs_from": 1}
    names = [bench.submit(random_tokens(40, seed), 300, seed=seed, **options) for seed in range(4)]
    bench.drain()
    retractions = [bench.check(name).retractions for name in names]
    assert retractions[0] == 0 < retractions[-1]


def test_a_prompt_that_can_never_fit_is_rejected_at_once():
    bench = Bench(full=4)
    finish = bench.answers[bench.submit([1] * 256)].finish
    assert isinstance(finish, Rejected)
    assert "maximum context length is 256 tokens" in finish.message
    assert len(bench.generate([1] * 255).tokens) == 1
    assert bench.generate([1] * 256, max_new_tokens=0).finish == ReachedLength()


def test_a_prompt_that_fits_the_context_but_not_the_window_pool_blocks_nobody():
    bench = Bench(sliding=3, window=500)
    too_long, short = bench.submit([1] * 400), bench.submit([2] * 150)
    assert isinstance(bench.answers[too_long].finish, Rejected)
    bench.drain()
    bench.check(short)


@pytest.mark.parametrize("sliding", [4, 5, 9])
def test_a_window_pool_smaller_than_two_chunks_does_not_deadlock(sliding):
    bench = Bench(sliding=sliding, chunk=512)
    names = [bench.submit(random_tokens(900, seed), max_new_tokens=150) for seed in range(3)]
    bench.drain()
    assert all(len(bench.check(name).tokens) == 150 for name in names)


def test_a_conversation_goes_on_in_the_smallest_window_pool():
    bench = Bench(sliding=6, window=256)
    prompt = []
    for length in (260, 130, 70, 200, 330):
        cached = len(prompt) // 64 * 64
        prompt = prompt + random_tokens(length, seed=length)
        assert bench.generate(prompt).cached_tokens == cached


@pytest.mark.parametrize("run_ahead", [None, 1])
def test_equal_answers_keep_their_pages_while_they_are_decoded(run_ahead):
    bench = Bench(sliding=19, chunk=2048, run_ahead=run_ahead)
    names = [bench.submit(random_tokens(100, seed), max_new_tokens=600) for seed in (0, 0, 1)]
    bench.drain()
    assert all(len(bench.check(name).tokens) == 600 for name in names)


STAGES = {
    "queued": lambda load, answer: load.waiting == 2,
    "between chunks": lambda load, answer: load.running == 2 and load.waiting_tokens < 200,
    "decoding": lambda load, answer: answer.tokens,
    "preempted": lambda load, answer: answer.tokens and load.waiting,
}


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("run_ahead", [None, 1])
def test_an_abort_ends_one_request_and_returns_its_pages(stage, run_ahead):
    bench = Bench(full=10, chunk=64, run_ahead=run_ahead)
    other = bench.submit([1], max_new_tokens=400)
    name = bench.submit(random_tokens(200, seed=0), max_new_tokens=400)
    bench.run_until(lambda: STAGES[stage](bench.scheduler.stats(), bench.answers[name]))
    bench.scheduler.abort(name)
    assert bench.answers[name].finish == Aborted()
    bench.scheduler.abort(name)
    bench.drain()
    bench.check(name, complete=False)
    bench.check(other)


def test_aborting_every_sample_of_one_prompt_leaks_nothing():
    bench = Bench(rows=2)
    prompt = random_tokens(300, seed=0)
    names = [bench.submit(prompt, 400, temperature=1.0, seed=seed) for seed in range(4)]
    bench.run_until(lambda: bench.answers[names[1]].tokens)
    for name in names:
        bench.scheduler.abort(name)
    assert [bench.answers[name].finish for name in names] == [Aborted()] * 4
    bench.drain()


@pytest.mark.parametrize("position", [0, 130, 299])
def test_a_prompt_with_logits_that_are_not_finite_fails_alone_and_is_not_cached(position):
    bench = Bench(full=10, sliding=10, chunk=100)
    prompt = random_tokens(300, seed=0)
    prompt[position] = POISON
    other, poisoned = bench.submit([1], max_new_tokens=100), bench.submit(prompt)
    bench.drain()
    assert isinstance(bench.answers[poisoned].finish, Failed)
    bench.check(other)
    assert bench.generate([*prompt[:position], 1]).cached_tokens == 0
    bench.generate([2], max_new_tokens=639)  # Reuses every page.


@pytest.mark.parametrize("aborted_first", [False, True])
def test_a_row_whose_logits_stop_being_finite_fails_alone(aborted_first):
    bench = Bench(full=10, sliding=10, run_ahead=1)
    other, doomed = bench.submit([1], 200), bench.submit([2], 200)
    bench.run_until(lambda: len(bench.answers[doomed].tokens) > 70)
    bench.run_ahead.feed(row=1, token=POISON)
    if aborted_first:
        bench.scheduler.abort(doomed)
    bench.drain()
    answer = bench.check(doomed, complete=False)
    assert isinstance(answer.finish, Aborted if aborted_first else Failed)
    bench.check(other)
    assert bench.generate([2, *answer.tokens]).cached_tokens == 0
    bench.generate([3], max_new_tokens=639)
