import importlib

import pytest

from support.paged import north_spec
from support.servers import REPOSITORY


@pytest.fixture
def http_decode(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY)
    return importlib.import_module("benchmark.http_decode")


def test_distinct_experts_are_counted_for_the_case_alone(http_decode):
    def info(**usage):
        counts = {b[1:]: {"layers": n, "experts": total} for b, (n, total) in usage.items()}
        return {"internal_states": [{"expert_usage": counts}]}

    before, after = info(b8=(10, 80)), info(b7=(5, 200), b8=(30, 1100))
    assert http_decode.distinct_experts(before, after, 8) == 51
    assert http_decode.distinct_experts(before, after, 4) is None
    assert http_decode.distinct_experts({}, {}, 8) is None


def test_only_steps_of_the_whole_batch_are_timed(http_decode):
    span = http_decode.Span(batch=3, tokens=50)
    # Streams join 40 steps apart, each after a second of prefill. A step takes 1 ms a stream.
    now, counts = 0.0, []
    for step in range(400):
        if step in (0, 40, 80):
            now += 1
            counts.append(0)
        now += 0.001 * len(counts) if step < 200 else 1
        for stream in range(len(counts)):
            counts[stream] += 1
            span.record(stream, counts[stream], now)
    assert span.gains == [50, 50, 50]
    assert span.end - span.start == pytest.approx(50 * 0.003)


@pytest.mark.parametrize(("kv_bytes", "limit"), [(2, 322), (1, 394)])
def test_the_limit_counts_the_bytes_of_the_kv(http_decode, kv_bytes, limit):
    row = {"mean_contexts": [128 * 1024], "tokens_per_second": 300}
    found = http_decode.against_the_limit(north_spec(49), row, 8, kv_bytes)
    assert round(found["limit_tokens_per_second"]) == limit
