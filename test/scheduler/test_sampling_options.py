"""Penalties, biases, least lengths and stop regexes through the scheduler."""

import random
import re

import pytest

from mk_frontend.messages import ReachedLength, Rejected, Stopped
from mk_frontend.patterns import check_patterns
from mk_runtime.scheduler import stop_patterns
from mk_runtime.scheduler.stop_patterns import StopPatterns
from support.toy_scheduler import Bench, random_tokens

STOPS = frozenset([0, 1, 2])
OPTIONS = [
    {"frequency_penalty": 0.25},
    {"presence_penalty": -1.5, "repetition_penalty": 2.0, "logit_bias": {3: -2.0, 9: 1.0}},
    {"min_new_tokens": 280, "suppressed_tokens": STOPS, "stop_tokens": STOPS},
    {},
]


@pytest.mark.parametrize("run_ahead", [None, 1])
@pytest.mark.parametrize("newest", range(3))
def test_options_hold_across_parks_and_preemption(newest, run_ahead):
    bench = Bench(full=12, run_ahead=run_ahead)
    names = [
        bench.submit(random_tokens(40, seed), 300, seed=seed, temperature=1.0, **options)
        for seed, options in enumerate(OPTIONS[newest + 1 :] + OPTIONS[: newest + 1])
    ]
    bench.drain()
    answers = [bench.check(name) for name in names]
    assert answers[-1].retractions > 0


@pytest.mark.parametrize("least", [0, 1, 2, 7])
def test_a_stop_token_comes_as_soon_as_it_may(least):
    stop = frozenset([5])
    options = {"logit_bias": {5: 50.0}, "stop_tokens": stop, "suppressed_tokens": stop}
    answer = Bench().generate([1, 2], 20, min_new_tokens=least, **options)
    assert (answer.tokens.index(5), answer.finish) == (least, Stopped(5))


def test_given_ids_are_scored_in_the_prompt_and_the_output():
    prompt, every = [3, 1, 4, 1, 5], tuple(range(16))
    answer = Bench().generate(prompt, scored_tokens=every, prompt_logprobs_from=1)
    entries = [*answer.outputs[0].prompt_logprobs, *(e for o in answer.outputs for e in o.logprobs)]
    for token, entry in zip(prompt[1:] + answer.tokens, entries, strict=True):
        assert entry.scores[token] == entry.logprob


PIECES = [b"a", b"b", b"ab", b" ", b"\n", b"c", b"{e}", b"\xc3", b"\xa9", b""]
PARTS = [
    *"abcé.^$", "{e}", "a+", "b*?", "(a|bc)", r"\b", r"\B", r"\s", r"\w{3}", "[^c]{9,}", "(?s:.*)",
    "(?=ab)", "(?!a)", "(?!.*c)", "(?<=b)", "(?<!a)", "cc", "(?m:^)", r"\Z",
]  # fmt: skip


def spell(tokens):
    return b"".join(PIECES[token] for token in tokens).decode(errors="replace")


@pytest.mark.parametrize("seed", range(4))
def test_stop_patterns_agree_with_re_on_the_whole_text(seed, monkeypatch):
    monkeypatch.setattr(stop_patterns, "SKIP_EVERY_CHARACTERS", 3)
    pick = random.Random(seed)
    for _ in range(300):
        patterns = ["c" + "".join(pick.choices(PARTS, k=pick.randint(2, 6))) for _ in range(2)]
        patterns[1] = patterns[1][1:] + "c"
        check_patterns(patterns, 1000)
        finder, tokens, expected = StopPatterns(patterns, [0], spell), [], None
        while len(tokens) < 80 and expected is None:
            tokens.append(pick.randrange(len(PIECES)))
            expected = next((each for each in patterns if re.search(each, spell(tokens))), None)
            assert finder.feed(tokens[-1]) == expected, (patterns, spell(tokens))


def test_a_stop_pattern_ends_the_request_on_the_token_that_completes_it():
    answer = Bench(run_ahead=1).generate([1], 200, temperature=1.0, stop_patterns=("a.*[b-d]{2}",))
    assert answer.finish == Stopped("a.*[b-d]{2}")


def test_a_pattern_that_backtracks_without_end_costs_only_its_own_request():
    bench = Bench()
    slow = bench.submit([1], 200, stop_patterns=(r"^(\w|\w\w|\w\w\w)+\d",))
    other = bench.submit([2], 200)
    bench.drain()
    assert isinstance(bench.answers[slow].finish, Rejected)
    assert bench.check(other).finish == ReachedLength()
