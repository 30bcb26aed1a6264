"""Times a decoder's cycles with the draft model, for the policy that chooses the drafts' length."""

import time
from array import array
from collections.abc import Mapping, Sequence

import numpy as np

from mk_runtime.cache.states import SequenceState
from mk_runtime.decode.interface import Decoder, Row
from mk_runtime.sampling.params import Sampling
from mk_runtime.sizes import PAGE_TOKENS, pages_for
from mk_runtime.speculative.model_policy import CycleCosts

SETTLING_STEPS = 3
"""The first steps may have been queued before their draft's length was set."""
LEAST_COLUMN_SHARE = 0.25


class CycleTimer:
    """Its row writes to the pools' first pages, so the prefix cache must still be empty."""

    def __init__(
        self, decoder: Decoder, capacity: Sequence[int], vocab_size: int, context: int, steps: int
    ) -> None:
        self._decoder, self._capacity, self._vocab_size = decoder, capacity, vocab_size
        self._context, self._steps = context, steps

    def costs(self, positions: int, step_seconds: Mapping[int, float]) -> CycleCosts:
        draft = positions - 1
        long = max(1, self._context - (SETTLING_STEPS + self._steps + 1) * positions)
        plain, guessing = self._seconds(1, 0, uses_model=False), self._seconds(1, 0)
        drafting = self._seconds(1, draft)
        pass_seconds = max(0.0, guessing - plain)
        wider = np.interp(positions, [*step_seconds], [*step_seconds.values()]) - step_seconds[1]
        share = (drafting - draft * pass_seconds - plain) / max(float(wider), 1e-9)
        context_seconds = max(0.0, self._seconds(long, 0) - guessing)
        with_drafts = max(0.0, self._seconds(long, draft) - drafting - context_seconds)
        return CycleCosts(
            pass_seconds,
            column_share=min(max(share, LEAST_COLUMN_SHARE), 1.0),
            key_seconds=context_seconds / long,
            draft_key_seconds=with_drafts / long / draft,
        )

    def _seconds(self, position: int, draft: int, uses_model: bool = True) -> float:
        """The median of a row's cycles."""
        steps = SETTLING_STEPS + self._steps
        remaining = min(steps * (draft + 1), self._context - position)
        self._decoder.resume([self._row(position, remaining, uses_model)])
        self._decoder.limit_draft(0, draft)
        seconds: list[float] = []
        before = time.perf_counter()
        while remaining > 0 and len(seconds) < steps and (emitted := self._decoder.poll(1)):
            remaining -= len(emitted)
            cycles, now = sum(each.draft_index == 0 for _, each in emitted), time.perf_counter()
            seconds += [(now - before) / cycles] * cycles
            before = now
        self._decoder.park()
        return float(np.median(seconds[SETTLING_STEPS:] or seconds or [0.0]))

    def _row(self, position: int, remaining: int, uses_model: bool) -> Row:
        entries = range(pages_for(position + remaining + PAGE_TOKENS))
        pages = [[entry % count + 1 for entry in entries] for count in self._capacity]
        history = array("q", (7919 * i % self._vocab_size for i in range(position + 1)))
        sampling = Sampling(temperature=1.0)
        state = SequenceState(position=position)
        row = history[-1], position, remaining, frozenset[int](), sampling, pages
        return Row(*row, history=history, uses_draft_model=uses_model, state=state)
