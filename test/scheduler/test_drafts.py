"""The length of drafts follows from how the guesses went, and from what a wider step costs."""

import pytest

from mk_runtime.sampling.params import NO_DRAFT, Sampled
from mk_runtime.speculative.lengths import DraftPolicy, DraftStats

DENSE = {1: 1.0, 8: 1.05, 32: 1.3}
EXPERTS = {1: 2.4, 2: 3.5, 4: 5.6, 8: 9.0, 32: 19.0}
COMPUTE_BOUND = {1: 1.0, 32: 32.0}


def after(*draft_tokens):
    """The token is always 1."""
    record = DraftStats()
    for draft_token in draft_tokens:
        record.note(Sampled(1, 0.0, draft_token=draft_token))
    return record


RIGHT, WRONG, SILENT = (after(*[draft_token] * 60) for draft_token in (1, 2, NO_DRAFT))


@pytest.mark.parametrize(
    ("costs", "records", "lengths"),
    [
        (EXPERTS, [RIGHT], [7]),
        (EXPERTS, [WRONG], [0]),
        (DENSE, [SILENT], [0]),
        (COMPUTE_BOUND, [RIGHT], [0]),
        (EXPERTS, [WRONG, RIGHT, SILENT], [0, 7, 0]),
        (DENSE, [RIGHT] * 10, [2] * 10),
        (DENSE, [RIGHT] * 17, [0] * 17),
    ],
)
def test_lengths(costs, records, lengths):
    assert DraftPolicy(8, costs).lengths(records) == lengths


@pytest.mark.parametrize("costs", [DENSE, EXPERTS])
@pytest.mark.parametrize("accuracy", [0.3, 0.6, 0.8, 0.9])
def test_one_row_gets_the_length_with_the_most_tokens_a_second(costs, accuracy):
    def seconds(columns):
        low, high = max(c for c in costs if c <= columns), min(c for c in costs if c > columns)
        return costs[low] + (costs[high] - costs[low]) * (columns - low) / (high - low)

    def rate(length):
        return (1 - accuracy ** (length + 1)) / (1 - accuracy) / seconds(length + 1)

    (length,) = DraftPolicy(8, costs).lengths([DraftStats(1.0, accuracy)])
    assert length == max(range(8), key=rate)


def test_drafts_stop_soon_after_the_matches_and_come_back_with_them():
    policy, copying, writing = DraftPolicy(8, EXPERTS), [1] * 50, [NO_DRAFT] * 9
    assert policy.lengths([after(*copying, *writing)]) == [0]
    assert policy.lengths([after(*copying, *writing, 1, 1)]) != [0]
