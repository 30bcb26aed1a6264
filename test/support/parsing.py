"""Runs the output parser, and puts its events together as a client would."""

import itertools
from typing import NamedTuple

from mk_frontend.chat.events import CallArguments, CallEnd, CallStart, Reasoning, Text


class Answer(NamedTuple):
    reasoning: str = ""
    text: str = ""
    calls: tuple = ()
    """Each is a name and the text of its arguments."""
    unfinished: frozenset = frozenset()


def gather(events):
    reasoning, text, calls, unfinished = "", "", [], set()
    for event, following in itertools.pairwise([*events, None]):
        assert getattr(event, "text", None) != ""
        match event:
            case Reasoning():
                reasoning += event.text
            case Text():
                text += event.text
            case CallStart():
                assert event.index == len(calls) and isinstance(following, CallArguments)
                calls.append([event.name, ""])
                unfinished.add(event.index)
            case CallArguments():
                assert event.index == len(calls) - 1 and event.index in unfinished
                calls[-1][1] += event.text
            case CallEnd():
                unfinished.remove(event.index)
    return Answer(reasoning, text, tuple(map(tuple, calls)), frozenset(unfinished))


def parse(parser, chunks, cut_off=False):
    """A string as `chunks` arrives one character at a time."""
    events = [event for chunk in chunks for event in parser.feed(chunk)]
    return gather(events + parser.finish(cut_off))


def parse_every_way(new_parser, output, cut_off=False):
    """The answer, which must be the same whole, by characters, and split at any one place."""
    answer = parse(new_parser(), output, cut_off)
    for cut in range(len(output)):
        assert parse(new_parser(), [output[:cut], output[cut:]], cut_off) == answer
    return answer


def random_chunks(rng, output):
    cuts = sorted(rng.choices(range(len(output) + 1), k=rng.choice([1, 5, 40])))
    return [output[start:end] for start, end in itertools.pairwise([0, *cuts, len(output)])]
