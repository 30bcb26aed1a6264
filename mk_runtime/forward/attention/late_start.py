"""Attention that leaves out a sequence's first keys, which FlashInfer has no mask for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mk_runtime.cache.groups import CacheGroup
from mk_runtime.forward.attention.paged import FlashAttention
from mk_runtime.forward.attention.plain import PlainAttention
from mk_runtime.forward.batch import Chunk


class LateStartAttention:
    """Redoes in plain PyTorch the queries whose window reaches back before `first_key`."""

    def __init__(
        self, fast: FlashAttention, group: CacheGroup, index: int, device: torch.device
    ) -> None:
        self._fast, self._plain = fast, PlainAttention(group, index, device)
        self._mixer = group.attention
        self._rows: list[slice] = []

    def warm_up(self, keys: Tensor, values: Tensor) -> None:
        self._fast.warm_up(keys, values)

    def plan(self, chunks: Sequence[Chunk]) -> None:
        self._fast.plan(chunks)
        window, early, self._rows, row = self._mixer.window, [], [], 0
        for chunk in chunks:
            end = min(chunk.end, self._mixer.first_key + window - 1) if window else chunk.end
            if (count := end - chunk.start) > 0:
                early.append(Chunk(chunk.tokens[:count], chunk.start, chunk.pages))
                self._rows.append(slice(row, row + count))
            row += len(chunk.tokens)
        self._plain.plan(early)

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        output = self._fast(queries, keys, values)
        if self._rows:
            redone = self._plain(torch.cat([queries[rows] for rows in self._rows]), keys, values)
            parts = redone.split([rows.stop - rows.start for rows in self._rows])
            for rows, part in zip(self._rows, parts, strict=True):
                output[rows] = part
        return output
