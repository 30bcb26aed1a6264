"""Drafts by prompt lookup. csrc/sampler/prompt_lookup.cuh does the same on the GPU."""

from array import array

import numpy as np

SHORTEST_MATCH = 3
LONG_MATCH = 8
"""From this length on, a match is trusted over a draft model."""
LONGEST_MATCH = 12


def propose(history: "array[int]", count: int, shortest: int = SHORTEST_MATCH) -> list[int]:
    """What followed the longest, and then the latest, earlier copy of the last tokens. Or []."""
    tokens, last = np.asarray(history), len(history) - 1
    ends, length = np.flatnonzero(tokens[:last] == tokens[last]), 1
    while length < LONGEST_MATCH:
        inside = ends[ends >= length]
        if not len(inside) or not (same := tokens[inside - length] == tokens[last - length]).any():
            break
        ends, length = inside[same], length + 1
    if length < shortest:
        return []
    # A copy that catches up with the history's end goes on with what it has copied.
    end = int(ends[-1])
    return [history[end + 1 + draft_index % (last - end)] for draft_index in range(count)]
