import importlib

import pytest

from support.servers import REPOSITORY


@pytest.fixture
def agents(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY)
    return importlib.import_module("benchmark.agents")


def answer(agents, sent, events, **usage):
    """`events` are times, each with the count of tokens so far."""
    made = agents.Answer(sent)
    for now, count in events:
        made.record({"usage": {"completion_tokens": count, **usage}}, now)
    return made


def test_a_stream_that_decodes_for_a_quarter_of_the_time(agents):
    # Steps of 2 ms. From 1.5 s, after tokenising, 90 ms of prefill come before each 15 steps.
    now, events = 0.0, []
    for count in range(1, 1800):
        now += 0.002 + (0.09 if 1.5 < now < 7 and count % 15 == 0 else 0)
        events.append((now, count))
    cold = answer(agents, 1.0, [(7.0, 1)], prompt_tokens=1000)
    short = [answer(agents, 2.0, [(2.2, 1)]), answer(agents, 6.9, [(7.3, 1)])]
    found = agents.disturbance(answer(agents, 0.0, events), cold, short)
    assert found["decode_share"] == pytest.approx(0.25, abs=0.01)
    assert found["gap_ms"] == {"median": 2.0, "p99": 92.0, "longest": 92.0}
    assert found["short_requests_answered_first"] == 1
    assert found["short_request_ms"]["longest"] == 400


def test_a_summary_counts_tokens_rather_than_events_and_shows_a_miss(agents):
    def turn(cached):
        events = [(0.1, 1), (0.11, 3), (0.12, 3), (0.14, 4)]
        details = {"cached_tokens": cached}
        return 900, answer(agents, 0.0, events, prompt_tokens=1000, prompt_tokens_details=details)

    found = agents.summarise([turn(896), turn(0)], seconds=2)
    assert (found["warm_turns"], found["cached_share"]) == (1, 0.448)
    assert found["output_tokens_per_second"] == 4
    assert found["first_token_ms"]["median"] == 100
    assert found["gap_ms"] == {"median": 20.0, "p99": 30.0, "longest": 30.0}
