"""What the scheduler and a decoder agree on."""

from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from mk_runtime.cache.pools import ByPool, PageTables

MAX_POSITIONS = 8
"""Of one row in one step: its own token, and a draft."""
NO_GUESS = -1

Mask = NDArray[np.int32] | None
"""Allows token t if bit t % 32 of word t // 32 is set. None allows every token."""


@dataclass(frozen=True)
class Sampling:
    """The three filters each look at the whole distribution, and a token must pass them all."""

    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token."""
    min_p: float = 0.0
    seed: int = 0
    """64 bits. A draw depends on the seed, the position and the logits, and on nothing else."""
    top_logprobs: int = 0
    scored_tokens: tuple[int, ...] = ()
    """Their logprobs are reported at every step."""


@dataclass(frozen=True)
class Adjustment:
    """Changes to the logits, made in this order and before the temperature."""

    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    bias: Mapping[int, float] = field(default_factory=dict)
    held_tokens: frozenset[int] = frozenset()
    held_until: int = 0
    """The first position for which a held token can be drawn."""
    counts: Counter[int] = field(default_factory=Counter)
    """The output so far, which is what the penalties apply to."""

    @property
    def penalizes(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1)

    def count(self, token: int) -> None:
        if self.penalizes:
            self.counts[token] += 1


@dataclass(frozen=True)
class Sampled:
    """Logprobs are taken after the temperature and before the filters."""

    token: int
    logprob: float
    """NaN when the logits were not finite. The token is then 0, and the row has ended."""
    top: tuple[tuple[int, float], ...] = ()
    """Leaves out tokens that cannot be drawn."""
    scores: tuple[float, ...] = ()
    """One for each of `Sampling.scored_tokens`. The least float32 stands for -infinity."""
    guess: int = NO_GUESS
    """What the drafter foresaw here, whether or not the step had room for it."""
    ahead: int = 0
    """How many tokens the same step gave this row before."""


@dataclass(frozen=True)
class Row:
    """A sequence whose KV is in place for every position before `position`."""

    token: int
    position: int
    """Where `token` stands. The next step writes its KV and samples its successor."""
    remaining: int
    """The row ends by itself after this many tokens, or on a stop token."""
    stop_tokens: frozenset[int]
    sampling: Sampling
    pages: PageTables
    adjustment: Adjustment | None = None
    """Its counts include `token`."""
    masked: bool = False
    """Each step waits for `Decoder.allow`."""
    history: "array[int] | None" = None
    """The tokens up to and including `token`, which a decoder that drafts needs."""


Emitted = list[tuple[int, Sampled]]
"""New tokens in order, each with the index of its row."""


class Decoder(Protocol):
    """Decodes a batch between `resume` and `park`. It starts parked.

    Once a row's last token has been returned, nothing touches that row's pages. Once the token
    at position p has been returned, nothing touches pages wholly behind p's window.
    """

    @property
    def max_columns(self) -> int:
        """The most positions in a step, over all rows and their drafts."""

    def resume(self, rows: Sequence[Row]) -> None:
        """Start on a new batch. Copies the tables, counts and history. Only while parked."""

    def grant(self, row: int, pages: ByPool[Sequence[int]]) -> None:
        """Append pages to a row's tables without parking. The batch waits for a row without one."""

    def allow(self, row: int, mask: Mask) -> None:
        """Copy the mask of a masked row's next token: after `resume`, and after each of its tokens.

        The batch waits for it, but `park` does not.
        """

    def limit_draft(self, row: int, tokens: int) -> None:
        """From a coming step on. The limit starts at 0, and stays there for a masked row.

        A draft changes when tokens come, and not which.
        """

    def poll(self, timeout: float) -> Emitted:
        """Return as soon as there are tokens, or after `timeout` seconds. Raises DeviceFault."""

    def park(self) -> Emitted:
        """Stop at a step boundary with the GPU idle, and return the tokens not yet polled."""

    def close(self) -> None: ...
