"""How the rows of a batch divide among sequences, for the host and for the device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

BLOCK_TOKENS = 64


class Block(NamedTuple):
    """Up to `BLOCK_TOKENS` rows of a segment, which is a part of a span between snapshots."""

    start: int
    segment_end: int
    span: int
    snapshot: int
    """Unless 0, this slot gets a copy of the state at the segment's end."""

    @property
    def rows(self) -> slice:
        return slice(self.start, min(self.start + BLOCK_TOKENS, self.segment_end))


@dataclass(frozen=True)
class Spans:
    edges: list[int]
    """Span `i` has the rows from `edges[i]` to `edges[i + 1]`."""
    slots: list[int]
    """Of the spans' states."""
    snapshots: Mapping[int, int]
    """More slots, each by the row before which it gets a copy of its span's state."""
    blocks: list[Block]
    edge_tensor: Tensor
    slot_tensor: Tensor
    block_tensor: Tensor
    first_blocks: Tensor
    """The number of each span's first block."""

    @staticmethod
    def of(
        lengths: Sequence[int],
        slots: Sequence[int],
        snapshots: Mapping[int, int],
        device: torch.device,
    ) -> "Spans":
        edges, first_blocks = [0, *accumulate(lengths)], []
        blocks: list[Block] = []
        for span, (first, last) in enumerate(pairwise(edges)):
            first_blocks.append(len(blocks))
            cuts = sorted(row for row in snapshots if first < row < last)
            for start, end in pairwise([first, *cuts, last]):
                starts = range(start, end, BLOCK_TOKENS)
                blocks += (Block(row, end, span, snapshots.get(end, 0)) for row in starts)
        tensors = (
            torch.from_numpy(np.array(each, np.int32)).to(device, non_blocking=True)
            for each in (edges, slots, blocks, first_blocks)
        )
        return Spans(edges, list(slots), snapshots, blocks, *tensors)
