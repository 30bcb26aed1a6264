"""A ragged batch: a run of new tokens from each of several sequences."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from mk_runtime.cache.pools import PageTables
from mk_runtime.cache.states import SequenceState
from mk_runtime.sizes import PAGE_TOKENS, pages_for

FEW_TOKENS = 2 * PAGE_TOKENS
"""A batch up to this size takes longer to launch than to run, so it skips optional kernels."""


@dataclass(frozen=True)
class Chunk:
    """At least one new token of a sequence whose KV is in place before `start`."""

    tokens: Sequence[int]
    start: int
    pages: PageTables
    """Must reach `end`. Entries wholly behind the window of `start` are never read."""
    only_last: bool = False
    """Only the last token needs an output, so the last layer gives the others just their KV."""
    state: SequenceState | None = None
    """For recurrent layers. It must have come as far as `start`, pending updates included."""
    tentative: bool = False
    """The tokens of a decode step, which enter the state only if the next chunk follows them."""

    @property
    def output_rows(self) -> int:
        return 1 if self.only_last else len(self.tokens)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


def first_visible(position: int, window: int | None) -> int:
    return 0 if window is None else max(position - window + 1, 0)


def token_ids(chunks: Sequence[Chunk], device: torch.device) -> Tensor:
    return _to_device([np.asarray(chunk.tokens) for chunk in chunks], device)


def positions(chunks: Sequence[Chunk], device: torch.device) -> Tensor:
    return _to_device([np.arange(chunk.start, chunk.end) for chunk in chunks], device)


def outputs(chunks: Sequence[Chunk], device: torch.device) -> tuple[list[Chunk], Tensor]:
    """The tokens that need an output: as chunks of their own, and as rows of the batch."""
    tails, rows = [], []
    for chunk, end in zip(chunks, accumulate(len(each.tokens) for each in chunks), strict=True):
        count = chunk.output_rows
        tails.append(Chunk(chunk.tokens[-count:], chunk.end - count, chunk.pages))
        rows.append(np.arange(end - count, end))
    return tails, _to_device(rows, device)


def kv_slots(chunks: Sequence[Chunk], group: int, device: torch.device) -> Tensor:
    """Where each new token's KV goes, as `page * PAGE_TOKENS + offset`."""

    def slots(chunk: Chunk) -> np.ndarray:
        first_page, offset = divmod(chunk.start, PAGE_TOKENS)
        pages = np.asarray(chunk.pages[group][first_page : pages_for(chunk.end)])
        page, within = np.divmod(offset + np.arange(len(chunk.tokens)), PAGE_TOKENS)
        return pages[page] * PAGE_TOKENS + within

    return _to_device([slots(chunk) for chunk in chunks], device)


def int32(values: Sequence[int]) -> Tensor:
    return torch.from_numpy(np.array(values, dtype=np.int32))


def _to_device(parts: list[np.ndarray], device: torch.device) -> Tensor:
    return torch.from_numpy(np.concatenate(parts, dtype=np.int64)).to(device, non_blocking=True)
