"""When a request ends, and what a stream may show before that."""

import random

import pytest

from mk_frontend.messages import ReachedLength, Stopped
from mk_runtime.scheduler.stop_strings import StopStrings
from support.toy_scheduler import Bench, text

PIECES = [b"", b"a", b"b", b"ab", b"ba", b"aab", b" ", b"\xc3", b"\xa9", b"\xa9a\xc3", b"\xc3\xa9"]


def spell(tokens):
    return b"".join(PIECES[token] for token in tokens).decode(errors="replace")


@pytest.mark.parametrize("seed", range(10))
def test_stop_strings_agree_with_searching_the_whole_text(seed):
    pick = random.Random(seed)
    for _ in range(300):
        stops = ["".join(pick.choices("abé ", k=pick.randint(1, 5))) for _ in range(2)]
        finder, tokens = StopStrings(stops, [1, 2], spell), []
        while len(tokens) < 60:
            tokens.append(pick.randrange(len(PIECES)))
            found, whole = finder.feed(tokens[-1]), spell(tokens)
            matches = sorted((whole.index(stop), stop) for stop in stops if stop in whole)
            assert found == (matches[0][1] if matches else None)
            if found:
                assert len(spell(tokens[: finder.safe_tokens])) <= matches[0][0]
                break
            may_start = any(whole.endswith(s[:n]) for s in stops for n in range(1, len(s)))
            if not may_start and not whole.endswith("\ufffd"):
                assert finder.safe_tokens == len(tokens)


def test_a_leading_space_that_depends_on_the_token_before_is_seen():
    def sentence_piece(tokens):
        return "".join([" one", " two", ""][token] for token in tokens).removeprefix(" ")

    assert StopStrings([" two"], [0], sentence_piece).feed(1) == " two"
    finder = StopStrings(["one two"], [1], sentence_piece)
    assert [finder.feed(token) for token in (0, 2, 1)] == [None, None, "one two"]


@pytest.mark.parametrize("token", [0, 1, 8], ids=["empty", "text", "broken"])
def test_each_token_decodes_a_bounded_number_of_others(token):
    lengths = []
    finder = StopStrings(["ab"], [1] * 1000, lambda ids: lengths.append(len(ids)) or spell(ids))
    for _ in range(1000):
        finder.feed(token)
    assert max(lengths) < 150
    assert finder.safe_tokens > 900


@pytest.fixture
def bench():
    return Bench(run_ahead=1)


@pytest.fixture
def unstopped(bench):
    return bench.generate([1, 2, 3], max_new_tokens=40).tokens


def test_no_part_of_a_stop_string_is_streamed_before_the_end(bench, unstopped):
    stop = text(unstopped[20:25])
    answer = bench.generate([1, 2, 3], 40, stop_strings=(stop,))
    assert (answer.tokens, answer.finish) == (unstopped[:25], Stopped(stop))
    assert list(answer.outputs[-1].tokens)[-5:] == unstopped[20:25]
    bench.drain()


def test_tokens_that_were_held_back_come_with_the_last_output(bench, unstopped):
    answer = bench.generate([1, 2, 3], 24, stop_strings=(text(unstopped[20:25]),))
    assert (answer.tokens, answer.finish) == (unstopped[:24], ReachedLength())


def test_a_stop_on_the_last_allowed_token_is_reported_as_a_stop(bench, unstopped):
    stop = text(unstopped[20:25])
    assert bench.generate([1, 2, 3], 25, stop_strings=(stop,)).finish == Stopped(stop)
    first = unstopped[0]
    assert bench.generate([1, 2, 3], 1, stop_tokens=frozenset([first])).finish == Stopped(first)


def test_a_stop_token_is_the_last_token(bench, unstopped):
    stop = unstopped[5]
    answer = bench.generate([1, 2, 3], 40, stop_tokens=frozenset([stop]))
    assert (answer.tokens, answer.finish) == (unstopped[: unstopped.index(stop) + 1], Stopped(stop))


def test_a_stop_string_does_not_begin_in_the_prompt(bench, unstopped):
    answer = bench.generate([1, 2, 3], 40, stop_strings=(text([1, 2, 3, *unstopped[:2]]),))
    assert answer.finish == ReachedLength()
