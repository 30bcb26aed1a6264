"""Times decode steps of each width, which tells the length policy what a draft costs."""

import time
from array import array

from mk_runtime.cache.pools import ByPool
from mk_runtime.decode.interface import Decoder, Row
from mk_runtime.sampling.params import Sampling

TIMED_STEPS = 3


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
