"""How long each row's drafts may be: as long as they are likely to repay the wider step."""

import time
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mk_runtime.cache.pools import ByPool
from mk_runtime.decode.interface import NO_GUESS, Decoder, Row, Sampled, Sampling

LEAST_COVERAGE = 0.15
LEAST_SPEED_UP = 1.03
"""Covers the further launches of the sampler, which the costs leave out."""
TIMED_STEPS = 3


@dataclass
class GuessRecord:
    """Moving averages for one request. The drafter guesses even while it may not draft."""

    coverage: float = 0.0
    """The share of tokens for which there was a guess."""
    accuracy: float = 0.6
    """The share of guesses that were right."""

    def note(self, sampled: Sampled) -> None:
        has_guess = sampled.guess != NO_GUESS
        self.coverage += (has_guess - self.coverage) / 5
        if has_guess:
            self.accuracy += ((sampled.guess == sampled.token) - self.accuracy) / 12


class DraftPolicy:
    def __init__(self, positions: int, step_seconds: Mapping[int, float]) -> None:
        """`step_seconds` is by the number of columns, in rising order up to the most."""
        self._positions = positions
        self._columns = max(step_seconds)
        self._widths = np.array(list(step_seconds))
        self._seconds = np.maximum.accumulate(list(step_seconds.values()))

    def lengths(self, records: Sequence[GuessRecord]) -> list[int]:
        """Adds the likeliest draft token again and again, and keeps the fastest batch seen."""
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


def time_steps(decoder: Decoder, vocab_size: int) -> dict[int, float]:
    """Seconds by the number of columns. Rows write to the reserved page, and have no context.

    A long context adds the same to every width, so drafts pay a little better than this says.
    """

    def seconds(columns: int) -> float:
        decoder.resume([_row(seed, vocab_size) for seed in range(columns)])
        began, tokens = time.perf_counter(), 0
        while tokens < TIMED_STEPS * columns and (emitted := decoder.poll(1)):
            tokens += len(emitted)
        elapsed = time.perf_counter() - began
        decoder.park()
        return elapsed / TIMED_STEPS

    widths = sorted({min(2**power, decoder.max_columns) for power in range(6)})
    return {columns: min(seconds(columns), seconds(columns)) for columns in widths}


def _row(seed: int, vocab_size: int) -> Row:
    token, sampling = 7919 * (seed + 1) % vocab_size, Sampling(temperature=1.0, seed=seed)
    history = array("q", [token])
    return Row(token, 0, TIMED_STEPS, frozenset(), sampling, ByPool([0], [0]), history=history)
