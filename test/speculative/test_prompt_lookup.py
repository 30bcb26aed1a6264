"""Both drafters against the definition."""

import random
from array import array
from dataclasses import replace

import pytest
import torch

from decode.driving import decode, row
from decode.toy import TABLE_PAGES, ToyForward, toy_decoder
from mk_runtime.sampling.params import NO_DRAFT
from mk_runtime.speculative.prompt_lookup import LONGEST_MATCH, SHORTEST_MATCH, propose


def by_definition(tokens, count):
    for length in range(min(LONGEST_MATCH, len(tokens) - 1), SHORTEST_MATCH - 1, -1):
        for start in reversed(range(len(tokens) - length)):
            if tokens[start : start + length] == tokens[-length:]:
                extended = list(tokens)
                for offset in range(count):
                    extended.append(extended[start + length + offset])
                return extended[len(tokens) :]
    return []


def histories(count, longest):
    pick = random.Random(0)
    for _ in range(count):
        tokens = pick.choices(range(pick.choice([1, 2, 5, 90])), k=pick.randint(1, longest))
        yield tokens + tokens[pick.randrange(len(tokens)) :][: pick.choice([0, 2, 3, 20])]


def test_the_host():
    cases = [*histories(300, 8), *histories(300, 200)]
    expected = [by_definition(tokens, 8) for tokens in cases]
    assert [propose(array("q", tokens), 8) for tokens in cases] == expected
    assert 100 < expected.count([]) < 500


@pytest.mark.gpu
@pytest.mark.nvcc
@pytest.mark.parametrize("longest", [8, 64 * TABLE_PAGES - 30])
def test_the_gpu(longest):
    cases = list(histories(32, longest))
    rows = [replace(row(each[-1], len(each) - 1), history=array("q", each)) for each in cases]
    drawn = decode(toy_decoder(ToyForward(torch.zeros(1, 97), max_positions=2)), rows)
    assert [one.draft_token for (one,) in drawn] == [
        [*by_definition(c, 1), NO_DRAFT][0] for c in cases
    ]
