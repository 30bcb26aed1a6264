"""At ten times the queue or the prompt, the scheduler does at most ten times the work.

Work is counted in lines of Python run, ours and those of SGLang's cache, but not the toy model's.
"""

import sys
import tracemalloc

import pytest

from mk_frontend.messages import Failed, ReachedLength
from support.toy_scheduler import Bench, random_tokens

SLACK = 1.15
COUNTED = ("mk_runtime/scheduler/", "mk_runtime/cache/", "sglang/")


def lines_run(job):
    count = 0

    def count_line(frame, event, argument):
        nonlocal count
        count += 1
        return count_line

    def on_call(frame, event, argument):
        return count_line if any(part in frame.f_code.co_filename for part in COUNTED) else None

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        job()
    finally:
        sys.settrace(before)
    return count


def finish(bench):
    bench.run_until(lambda: bench.scheduler.idle)
    assert all(bench.answers[name].finish for name in bench.params)


def distinct_prompts(bench, count):
    for seed in range(count):
        bench.submit(random_tokens(70, seed), 2)
    finish(bench)


def one_system_prompt(bench, count):
    for seed in range(count):
        bench.submit(random_tokens(128, -1) + random_tokens(6, seed), 2, system_tokens=128)
    finish(bench)


def all_aborted(bench, count):
    for name in reversed([bench.submit(random_tokens(70, seed)) for seed in range(count)]):
        bench.scheduler.stats()
        bench.scheduler.abort(name)
    finish(bench)


@pytest.mark.parametrize("traffic", [distinct_prompts, one_system_prompt, all_aborted])
def test_ten_times_the_queue(traffic):
    def work(count):
        bench = Bench(full=32, sliding=32, rows=8, chunk=1024)
        return lines_run(lambda: traffic(bench, count))

    assert 5 < work(1500) / work(150) < 10 * SLACK


@pytest.mark.parametrize("window", [None, 100])
def test_ten_times_the_prompt(window):
    def work(length):
        bench = Bench(full=4096, sliding=512, window=window, chunk=2048)
        prompt = random_tokens(length, 0)

        def two_turns():
            for more in ([], [1] * 100):
                bench.submit(prompt + more)
                finish(bench)

        return lines_run(two_turns)

    assert 2 < work(200_000) / work(20_000) < 10 * SLACK


def test_a_waiting_request_holds_a_few_bytes_a_token():
    def bytes_a_token(count, length):
        bench, prompt = Bench(full=4096), random_tokens(length, 0)
        tracemalloc.start()
        for _ in range(count):
            bench.submit(prompt)
        bench.scheduler.step()
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return held / count / length

    # 8 are the bench's own copy, 8 the request's, and 8.6 the cache keys of the first 64 requests.
    for count, length in [(20, 2000), (200, 2000), (20, 20_000)]:
        assert 16 < bytes_a_token(count, length) < 32


def test_a_request_that_cannot_be_set_up_fails_alone():
    bench = Bench()
    bystander = bench.submit(random_tokens(70, 0), 20)
    bench.scheduler.step()
    odd = bench.submit([1, 2], stop_patterns=("(",))
    bench.drain()
    assert isinstance(bench.answers[odd].finish, Failed)
    assert bench.check(bystander).finish == ReachedLength()
