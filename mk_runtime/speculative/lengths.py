"""How long each row's drafts may be: as long as they are likely to repay the wider step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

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
    left_model: bool = False
    """It has decoded without the draft model, whose KV for it is therefore incomplete."""

    def note(self, sampled: Sampled) -> None:
        has_draft = sampled.draft_token != NO_DRAFT
        if not has_draft and sampled.draft_index > 0:
            return  # A draft model does not guess past the end of its draft.
        self.coverage += (has_draft - self.coverage) / 5
        if has_draft:
            self.accuracy += ((sampled.draft_token == sampled.token) - self.accuracy) / 12


class Offer(NamedTuple):
    """A column that the next step could have."""

    chance: float
    """That it gives a token, if it is filled."""
    coverage: float
    row: int
    place: int
    """In the row's draft, from 1."""


class DraftPolicy:
    """For prompt lookup, whose guesses cost nothing. `ModelPolicy` is for a draft model."""

    drafts_with_grammars = False

    def __init__(
        self, positions: int, step_seconds: Mapping[int, float], fixed: bool = False
    ) -> None:
        """`step_seconds` is by the number of columns, in rising order up to the most."""
        self._positions, self._fixed = positions, fixed
        self._columns = max(step_seconds)
        self._widths = np.array(list(step_seconds))
        self._seconds = np.maximum.accumulate(list(step_seconds.values()))

    def uses_model(self, record: DraftStats) -> bool:
        """Asked whenever a request starts or resumes decoding."""
        return False

    def note(self, record: DraftStats, sampled: Sampled, context: int) -> bool:
        """Returns whether `uses_model` has changed for the running requests."""
        record.note(sampled)
        return False

    def lengths(self, records: Sequence[DraftStats], contexts: Sequence[int] = ()) -> list[int]:
        """Adds draft tokens in order of their chance, up to the best expected tokens a second."""
        rows = len(records)
        longest = min(self._positions, self._columns // rows) - 1
        if self._fixed:
            return [longest] * rows
        offers = self._offers(records, longest)
        lengths = [0] * rows
        if not offers:
            return lengths
        for offer in offers[: self._rates(offers, records, contexts).argmax()]:
            lengths[offer.row] += 1
        return lengths

    def _offers(self, records: Sequence[DraftStats], longest: int) -> list[Offer]:
        offers = (
            Offer(record.accuracy**place, record.coverage, row, place)
            for place in range(1, longest + 1)
            for row, record in enumerate(records)
            if record.coverage >= LEAST_COVERAGE
        )
        return sorted(offers, reverse=True)

    def _rates(
        self, offers: Sequence[Offer], records: Sequence[DraftStats], contexts: Sequence[int]
    ) -> NDArray[np.float64]:
        """Tokens a second with none of the offers, with the first, with the first two and so on."""
        tokens = np.cumsum([len(records), *(offer.chance * offer.coverage for offer in offers)])
        rates: NDArray[np.float64] = tokens / self._cycle_seconds(offers, records, contexts)
        rates[0] *= LEAST_SPEED_UP
        return rates

    def _cycle_seconds(
        self, offers: Sequence[Offer], records: Sequence[DraftStats], contexts: Sequence[int]
    ) -> NDArray[np.float64]:
        return self._step_seconds(np.cumsum([len(records), *(each.coverage for each in offers)]))

    def _step_seconds(self, columns: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.interp(columns, self._widths, self._seconds)
