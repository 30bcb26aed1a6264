"""Attention on a contiguous BF16 copy of a sequence's KV, which fa3 reads faster than pages.

Each sequence has launches of its own, since fa3's last tile would read a neighbour's values, and
so any NaN among them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from flashinfer import BatchPrefillWithRaggedKVCacheWrapper
from torch import Tensor

from mk_runtime.forward.attention.kernels import gather_pages, merge_splits
from mk_runtime.forward.batch import Chunk, int32
from mk_runtime.forward.ops.triton_launch import launch
from mk_runtime.models.spec import Attention
from mk_runtime.sizes import PAGE_TOKENS, ceil_div

_MERGED_HEADS = 8


class GatheredAttention:
    """For one sequence at a time. `room` is `[key or value, token, head, dim]`, and is shared."""

    def __init__(
        self, mixer: Attention, settings: Mapping[str, Any], workspace: Tensor, room: Tensor
    ) -> None:
        """`settings` are the arguments of FlashInfer's `plan` that no batch changes."""
        self._mixer, self._settings, self._room = mixer, settings, room
        self._causal = BatchPrefillWithRaggedKVCacheWrapper(workspace, "NHD", backend="fa3")
        if mixer.window is None:
            self._prefix = BatchPrefillWithRaggedKVCacheWrapper(workspace, "NHD", backend="fa3")

    def plan(self, chunk: Chunk, pages: Sequence[int], splits: int) -> None:
        """With `splits`, the keys before the chunk are cut into that many parts."""
        queries, keys = len(chunk.tokens), len(pages) * PAGE_TOKENS - -chunk.end % PAGE_TOKENS
        self._pages = int32(pages).to(self._room.device, non_blocking=True)
        self._copies = self._room[:, :keys]
        self._splits = splits
        self._causal.plan(
            int32([0, queries]), int32([0, queries if splits else keys]), **self._settings
        )
        if splits:
            # The prefix needs no mask, so a KV head's query heads can be stacked as rows.
            rows = queries * self._mixer.query_heads // self._mixer.kv_heads
            self._prefix.plan(
                int32([rows * split for split in range(splits + 1)]),
                int32([chunk.start * split // splits for split in range(splits + 1)]),
                **{**self._settings, "causal": False, "num_qo_heads": self._mixer.kv_heads},
            )

    def run(self, queries: Tensor, pool: tuple[Tensor, Tensor], out: Tensor) -> None:
        (count, heads, size), kv_heads = queries.shape, self._mixer.kv_heads
        keys, values = self._copies
        launch(
            gather_pages,
            (len(self._pages), kv_heads),
            *pool,
            self._pages,
            keys,
            values,
            HEADS=kv_heads,
            HEAD_SIZE=size,
            PAGE_TOKENS=PAGE_TOKENS,
            num_warps=8,
        )
        if not self._splits:
            self._causal.run(queries, keys, values, out=out)
            return
        stacked = queries.view(count, kv_heads, -1, size).transpose(1, 2)
        stacked = stacked.expand(self._splits, *stacked.shape).contiguous().view(-1, kv_heads, size)
        parts, parts_lse = self._prefix.run(
            stacked, keys[:-count], values[:-count], return_lse=True
        )
        _, lse = self._causal.run(queries, keys[-count:], values[-count:], out=out, return_lse=True)
        launch(
            merge_splits,
            (count, ceil_div(heads, _MERGED_HEADS)),
            out,
            lse,
            parts,
            parts_lse,
            self._splits,
            HEADS=heads,
            KV_HEADS=kv_heads,
            HEAD_SIZE=size,
            HEAD_BLOCK=_MERGED_HEADS,
        )
