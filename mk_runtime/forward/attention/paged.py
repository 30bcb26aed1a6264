"""Paged attention through FlashInfer, on Hopper. Queries are BF16, and the KV may be FP8."""

import math
from collections.abc import Sequence
from itertools import accumulate, chain, product
from typing import Any

import torch
from torch import Tensor

from mk_runtime.cache.groups import CacheGroup
from mk_runtime.forward.attention import choice
from mk_runtime.forward.attention.flashinfer_build import configure_flashinfer
from mk_runtime.forward.batch import Chunk, first_visible, int32
from mk_runtime.jit import compiler_error
from mk_runtime.sizes import PAGE_TOKENS, pages_for

HEAD_SIZES = (64, 128, 256)
# fa2 splits keys only until it has two tiles an SM. Their float32 results take 35 MB at the most.
_WORKSPACE_BYTES = 64 << 20
_WRAPPER_BYTES = 9 << 20
_MOST_GATHERED_SEQUENCES = 4
_FEWEST_GATHERED_PAGES = 32
"""A shorter sequence's pass is nearly bound by its launches, and the copy would add one."""


def scratch_bytes(group: CacheGroup) -> int:
    if group.attention.window:
        return _WORKSPACE_BYTES + 3 * _WRAPPER_BYTES + _gather_bytes(group)
    wrappers = (2 + 2 * _MOST_GATHERED_SEQUENCES) * _WRAPPER_BYTES
    splits = 2 * choice.MAX_SPLIT_QUERIES * group.attention.query_values * 2
    return _WORKSPACE_BYTES + wrappers + splits + _gather_bytes(group)


def _gather_bytes(group: CacheGroup) -> int:
    """More where pages are slow: fa3 cannot read FP8, and takes twice as long with big heads."""
    size = group.attention.head_size
    if not group.is_fp8 and size < 128:
        return 0
    return (32 if group.attention.window else 640 if group.is_fp8 or size > 128 else 288) << 20


class FlashAttention:
    """The attention of one cache group's layers."""

    def __init__(self, group: CacheGroup, index: int, device: torch.device) -> None:
        configure_flashinfer()
        # These are slow to import, and only for a GPU.
        from flashinfer import BatchPrefillWithPagedKVCacheWrapper

        from mk_runtime.forward.attention.gathered import GatheredAttention

        self._mixer = mixer = group.attention
        self._group, self._kv_dtype = index, group.dtype
        self._settings = {
            "num_qo_heads": mixer.query_heads,
            "num_kv_heads": mixer.kv_heads,
            "head_dim_qk": mixer.head_size,
            "causal": True,
            "window_left": -1 if mixer.window is None else mixer.window - 1,
            "q_data_type": torch.bfloat16,
        }
        self._sms = torch.cuda.get_device_properties(device).multi_processor_count
        workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._paged = {
            backend: BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend=backend)
            for backend in (["fa2"] if group.is_fp8 else ["fa2", "fa3"])
        }
        self._room_pages = _gather_bytes(group) // (2 * math.prod(group.page_shape) * 2)
        shape = 2, self._room_pages * PAGE_TOKENS, mixer.kv_heads, mixer.head_size
        room = workspace.new_empty(shape, dtype=torch.bfloat16)
        sequences = 0 if not self._room_pages else 1 if mixer.window else _MOST_GATHERED_SEQUENCES
        self._gathered = [
            GatheredAttention(mixer, self._settings, workspace, room) for _ in range(sequences)
        ]
        self._planned: list[tuple[Any, slice]] = []
        """Each with its rows of the batch."""
        self._plan_uploaded = torch.cuda.Event()

    def warm_up(self, keys: Tensor, values: Tensor) -> None:
        """fa2 has a kernel for each of three tile sizes, and one that merges split keys."""
        tables = [[0] * _FEWEST_GATHERED_PAGES] * (self._group + 1)
        gathering = ["gathered"] if self._mixer.window else ["gathered", "split"]
        backends = [*self._paged, *(gathering if self._gathered else [])]
        for backend, tokens in product(backends, (1, 4, 32, 128)):
            chunk = Chunk([0] * tokens, _FEWEST_GATHERED_PAGES * PAGE_TOKENS - tokens, tables)
            shape = tokens, self._mixer.query_heads, self._mixer.head_size
            try:
                self.plan([chunk], backend)  # The first plan compiles.
            except (RuntimeError, OSError) as error:
                raise compiler_error(f"FlashInfer could not build {backend}", str(error)) from error
            self(keys.new_zeros(shape, dtype=torch.bfloat16), keys, values)

    def plan(self, chunks: Sequence[Chunk], backend: str | None = None) -> None:
        """`backend` is fa2 or fa3 on the pages, or else gathered, or gathered and always split."""
        tables = [visible_pages(chunk, self._group, self._mixer.window) for chunk in chunks]
        backend = backend or self._choose_backend(chunks, tables)
        # Each plan goes through one pinned buffer, which the last upload may still be reading.
        self._plan_uploaded.synchronize()
        if backend in self._paged:
            self._plan_pages(self._paged[backend], chunks, tables)
        else:
            self._plan_gathered(chunks, tables, always_split=backend == "split")
        self._plan_uploaded.record()

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        output = torch.empty_like(queries)
        for planned, rows in self._planned:
            planned.run(queries[rows], (keys, values), out=output[rows])
        return output

    def _choose_backend(self, chunks: Sequence[Chunk], tables: Sequence[Sequence[int]]) -> str:
        mixer, longest = self._mixer, max(map(len, tables))
        backend = choice.faster_backend(chunks, mixer.window, mixer.query_heads, self._sms)
        if len(chunks) <= len(self._gathered) and longest <= self._room_pages:
            is_alone = backend == "fa3" and len(chunks) == 1 and longest >= _FEWEST_GATHERED_PAGES
            if is_alone or any(choice.gains_from_splits(chunk, mixer) for chunk in chunks):
                return "gathered"
        return backend if backend in self._paged else "fa2"

    def _plan_pages(
        self, wrapper: Any, chunks: Sequence[Chunk], tables: Sequence[Sequence[int]]
    ) -> None:
        wrapper.plan(
            qo_indptr=int32([0, *accumulate(len(chunk.tokens) for chunk in chunks)]),
            paged_kv_indptr=int32([0, *accumulate(map(len, tables))]),
            paged_kv_indices=int32([*chain.from_iterable(tables)]),
            paged_kv_last_page_len=int32([(chunk.end - 1) % PAGE_TOKENS + 1 for chunk in chunks]),
            page_size=PAGE_TOKENS,
            kv_data_type=self._kv_dtype,
            **self._settings,
        )
        self._planned = [(wrapper, slice(None))]

    def _plan_gathered(
        self, chunks: Sequence[Chunk], tables: Sequence[Sequence[int]], always_split: bool
    ) -> None:
        self._planned, row = [], 0
        for gathered, chunk, table in zip(self._gathered, chunks, tables, strict=False):
            queries, splits = len(chunk.tokens), 0
            if always_split or choice.has_long_prefix(chunk, self._mixer):
                splits = choice.best_splits(queries, self._mixer, self._sms)
            gathered.plan(chunk, table, splits)
            self._planned.append((gathered, slice(row, row := row + queries)))


def visible_pages(chunk: Chunk, group: int, window: int | None) -> Sequence[int]:
    """FlashInfer aligns its masks with the last key, so released pages can simply be left out."""
    first_page = first_visible(chunk.start, window) // PAGE_TOKENS
    return chunk.pages[group][first_page : pages_for(chunk.end)]
