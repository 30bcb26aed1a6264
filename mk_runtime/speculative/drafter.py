"""What the eager back end needs from a drafter. csrc/sampler/drafter.cuh is the GPU's side."""

from array import array
from typing import Protocol


class Drafter(Protocol):
    def __call__(self, history: "array[int]", count: int) -> list[int]:
        """A guess at the `count` tokens that follow `history`, or [] for no guess."""
