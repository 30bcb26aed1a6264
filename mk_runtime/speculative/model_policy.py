"""The lengths of a draft model's drafts, and whether it is worth running at all."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mk_runtime.sampling.params import Sampled
from mk_runtime.speculative.lengths import DraftPolicy, DraftStats, Offer

log = logging.getLogger(__name__)

JUDGED_EVERY = 64
REMEMBERED_GUESSES = 1024
FIRST_REST_TOKENS = 16_384


@dataclass(frozen=True)
class CycleCosts:
    """What a cycle costs beyond a step of as many rows without context."""

    pass_seconds: float
    """Of the draft model, which makes one for each token of the longest draft, and at least one."""
    column_share: float
    """Of a draft's column, against a further row's. Neighbouring tokens share experts."""
    key_seconds: float
    """For each token of a row's context."""
    draft_key_seconds: float
    """The same, for each column of its draft."""


class ModelPolicy(DraftPolicy):
    """Even a model that never drafts takes a pass a step, so a poor one is given a rest.

    New requests try it again afterwards, and each rest in a row is twice as long as the last.
    """

    drafts_with_grammars = True

    def __init__(
        self,
        positions: int,
        step_seconds: Mapping[int, float],
        costs: CycleCosts,
        fixed: bool = False,
    ) -> None:
        super().__init__(positions, step_seconds, fixed)
        self._costs = costs
        self._guesses = self._right = 0
        self._rest_left, self._next_rest = 0, FIRST_REST_TOKENS

    def uses_model(self, record: DraftStats) -> bool:
        record.left_model |= self._rest_left > 0
        return not record.left_model

    def note(self, record: DraftStats, sampled: Sampled, context: int) -> bool:
        record.note(sampled)
        if self._rest_left > 0:
            self._rest_left -= 1
            if self._rest_left == 0:
                log.info("New requests try the draft model again.")
        elif sampled.by_model and not self._fixed:
            self._guesses += 1
            self._right += sampled.draft_token == sampled.token
            return self._guesses % JUDGED_EVERY == 0 and self._judge(context)
        return False

    def _judge(self, context: int) -> bool:
        """Returns whether it switched the model off, which takes two standard errors' certainty."""
        accuracy = self._right / self._guesses
        if self._pays(min(1.0, accuracy + self._guesses**-0.5), context):
            if self._guesses == REMEMBERED_GUESSES:
                self._guesses, self._right = self._guesses // 2, self._right // 2
                self._next_rest = FIRST_REST_TOKENS
            return False
        log.warning(
            "The draft model is switched off for the next %d tokens: %.0f%% of its last %d guesses "
            "were right, which does not repay its time here. Prompt lookup goes on.",
            self._next_rest,
            100 * accuracy,
            self._guesses,
        )
        self._rest_left, self._next_rest = self._next_rest, 2 * self._next_rest
        self._guesses = self._right = 0
        return True

    def _pays(self, accuracy: float, context: int) -> bool:
        """For a request that runs alone, which is where drafts gain most."""
        drafting = [DraftStats(1.0, accuracy)]
        offers = self._offers(drafting, min(self._positions, self._columns) - 1)
        plain = self._cycle_seconds([], [DraftStats(left_model=True)], [context])[0]
        return bool(self._rates(offers, drafting, [context])[1:].max() * plain > 1)

    def _cycle_seconds(
        self, offers: Sequence[Offer], records: Sequence[DraftStats], contexts: Sequence[int]
    ) -> NDArray[np.float64]:
        costs = self._costs
        columns = [len(records), *(each.coverage * costs.column_share for each in offers)]
        draft_keys = np.cumsum([0, *(each.coverage * contexts[each.row] for each in offers)])
        passes = [
            not all(record.left_model for record in records),
            *(0 if records[each.row].left_model else each.place for each in offers),
        ]
        seconds = self._step_seconds(np.cumsum(columns)) + sum(contexts) * costs.key_seconds
        seconds += draft_keys * costs.draft_key_seconds
        seconds += np.maximum.accumulate(passes) * costs.pass_seconds
        return seconds
