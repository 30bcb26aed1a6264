"""How the rows of a batch divide among sequences, for the host and for the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Spans:
    edges: list[int]
    """Span `i` has the rows from `edges[i]` to `edges[i + 1]`."""
    edge_tensor: Tensor
    slots: Tensor
    """Of the spans' states."""
    numbers: Tensor
    """0, 1, 2 and so on, one for each span."""

    @staticmethod
    def of(lengths: Sequence[int], slots: Sequence[int], device: torch.device) -> "Spans":
        edges = [0, *accumulate(lengths)]
        numbers = torch.arange(len(slots), dtype=torch.int32, device=device)
        return Spans(edges, upload(edges, device).int(), upload(slots, device), numbers)


def upload(indices: Sequence[int] | np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(indices, np.int64)).to(device, non_blocking=True)
