"""How a token is to be drawn, and what a draw gives."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

NO_DRAFT = -1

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
class Penalties:
    """Changes to the logits, made in this order and before the temperature."""

    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    bias: Mapping[int, float] = field(default_factory=dict)
    suppressed_tokens: frozenset[int] = frozenset()
    suppressed_until: int = 0
    """The first position for which a suppressed token can be drawn."""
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
    draft_token: int = NO_DRAFT
    """The drafter's guess at this token, whether or not the step had room to verify it."""
    draft_index: int = 0
    """0 for the first token that a step gives a row, 1 for the next, and so on."""
    by_model: bool = False
    """The guess is the draft model's, and not prompt lookup's."""
