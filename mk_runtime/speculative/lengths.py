"""How long each row's drafts may be: as long as they are likely to repay the wider step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mk_runtime.sampling.params import NO_DRAFT, Sampled

LEAST_COVERAGE = 0.15
LEAST_SPEED_UP = 1.03
"""Drafts must gain this much, to pay for sampler launches that the step times leave out."""


@dataclass
class DraftStats:
    """Moving averages for one request. The drafter guesses even while it may not draft."""

    coverage: float = 0.0
    """The share of tokens for which there was a guess."""
    accuracy: float = 0.6
    """The share of guesses that were right."""

    def note(self, sampled: Sampled) -> None:
        has_draft = sampled.draft_token != NO_DRAFT
        self.coverage += (has_draft - self.coverage) / 5
        if has_draft:
            self.accuracy += ((sampled.draft_token == sampled.token) - self.accuracy) / 12


class DraftPolicy:
    def __init__(self, positions: int, step_seconds: Mapping[int, float]) -> None:
        """`step_seconds` is by the number of columns, in rising order up to the most."""
        self._positions = positions
        self._columns = max(step_seconds)
        self._widths = np.array(list(step_seconds))
        self._seconds = np.maximum.accumulate(list(step_seconds.values()))

    def lengths(self, records: Sequence[DraftStats]) -> list[int]:
        """Adds draft tokens in order of their chance, up to the best expected tokens a second."""
        rows = len(records)
        longest = min(self._positions, self._columns // rows) - 1
        offers = [
            (record.accuracy**place, record.coverage, row)
            for place in range(1, longest + 1)
            for row, record in enumerate(records)
            if record.coverage >= LEAST_COVERAGE
        ]
        lengths = [0] * rows
        if not offers:
            return lengths
        offers.sort(reverse=True)
        chances, coverages, _ = np.array([(1, rows, 0), *offers]).T
        seconds = np.interp(coverages.cumsum(), self._widths, self._seconds)
        rates = (chances * coverages).cumsum() / seconds
        rates[0] *= LEAST_SPEED_UP
        for _, _, row in offers[: rates.argmax()]:
            lengths[row] += 1
        return lengths
