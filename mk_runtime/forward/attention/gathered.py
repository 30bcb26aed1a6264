"""Attention on a contiguous copy of one sequence's KV, which fa3 reads faster than pages."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from flashinfer import BatchPrefillWithRaggedKVCacheWrapper
from torch import Tensor

from mk_runtime.cache.groups import CacheGroup
from mk_runtime.forward.batch import Chunk
from mk_runtime.forward.ops.triton_kernels import gather_pages
from mk_runtime.forward.ops.triton_launch import launch
from mk_runtime.sizes import PAGE_TOKENS


class GatheredAttention:
    """For one sequence only: fa3's last tile would read a neighbour's values, and any NaN there."""

    def __init__(self, group: CacheGroup, workspace: Tensor, room_bytes: int) -> None:
        self._mixer = mixer = group.attention
        page = PAGE_TOKENS, mixer.kv_heads, mixer.head_size
        self.max_pages = room_bytes // (2 * math.prod(page) * group.dtype.itemsize)
        self._room = workspace.new_empty(2, self.max_pages, *page, dtype=group.dtype).flatten(1, 2)
        self._wrapper = BatchPrefillWithRaggedKVCacheWrapper(workspace, "NHD", backend="fa3")

    def plan(self, chunk: Chunk, pages: Sequence[int], settings: Mapping[str, Any]) -> None:
        """`settings` are the arguments of FlashInfer's `plan` that no batch changes."""
        tokens = len(pages) * PAGE_TOKENS - -chunk.end % PAGE_TOKENS
        table = torch.from_numpy(np.array(pages, dtype=np.int32))
        self._pages = table.to(self._room.device, non_blocking=True)
        self._copies = self._room[0, :tokens], self._room[1, :tokens]
        self._wrapper.plan(
            qo_indptr=torch.tensor([0, len(chunk.tokens)], dtype=torch.int32),
            kv_indptr=torch.tensor([0, tokens], dtype=torch.int32),
            **settings,
        )

    def run(self, queries: Tensor, pool: tuple[Tensor, Tensor], out: Tensor) -> None:
        launch(
            gather_pages,
            (len(self._pages), self._mixer.kv_heads),
            *pool,
            self._pages,
            *self._copies,
            HEADS=self._mixer.kv_heads,
            HEAD_SIZE=self._mixer.head_size,
            PAGE_TOKENS=PAGE_TOKENS,
            num_warps=8,
        )
        self._wrapper.run(queries, *self._copies, out=out)
