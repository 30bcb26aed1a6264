"""Paged attention through FlashInfer, on Hopper."""

from collections.abc import Sequence
from itertools import accumulate, chain, product

import numpy as np
import torch
from torch import Tensor

from mk_runtime.cache.groups import CacheGroup
from mk_runtime.errors import StartupError
from mk_runtime.forward.batch import Chunk, first_visible
from mk_runtime.sizes import PAGE_TOKENS, ceil_div, pages_for

HEAD_SIZES = (64, 128, 256)
_TILE_QUERIES = 128
_FA2_COST = 2.0
"""The time that fa2 takes for a query and a key, when fa3 takes 1 and both fill the GPU."""
# fa2 splits keys only until it has two tiles an SM. Their float32 results take 35 MB at the most.
_WORKSPACE_BYTES = 64 << 20
_PLAN_BYTES = 30 << 20  # Each of a group's three FlashInfer wrappers keeps 8 MiB.
_GATHER_BYTES = {"full": 288 << 20, "sliding": 32 << 20}
_FEWEST_GATHERED_PAGES = 32
"""A shorter sequence's pass is nearly bound by its launches, and the copy would add one."""


def scratch_bytes(group: CacheGroup) -> int:
    return _WORKSPACE_BYTES + _PLAN_BYTES + _gather_bytes(group)


def _gather_bytes(group: CacheGroup) -> int:
    """Gathering has been measured only for heads of 128."""
    return _GATHER_BYTES[group.kind] if group.attention.head_size == 128 else 0


class FlashAttention:
    """The attention of one cache group's layers."""

    def __init__(self, group: CacheGroup, index: int, device: torch.device) -> None:
        # These are slow to import, and only for a GPU.
        from flashinfer import BatchPrefillWithPagedKVCacheWrapper

        from mk_runtime.forward.attention.gathered import GatheredAttention

        self._mixer = mixer = group.attention
        self._group = index
        self._window = mixer.window
        self._settings = {
            "num_qo_heads": mixer.query_heads,
            "num_kv_heads": mixer.kv_heads,
            "head_dim_qk": mixer.head_size,
            "causal": True,
            "window_left": -1 if self._window is None else self._window - 1,
            "q_data_type": group.dtype,
        }
        self._sms = torch.cuda.get_device_properties(device).multi_processor_count
        workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._wrappers = {
            backend: BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend=backend)
            for backend in ("fa2", "fa3")
        }
        self._gathered = GatheredAttention(group, workspace, _gather_bytes(group))
        self._planned = self._wrappers["fa2"]
        self._plan_uploaded = torch.cuda.Event()

    def warm_up(self, keys: Tensor, values: Tensor) -> None:
        """fa2 has a kernel for each of three tile sizes, and one that merges split keys."""
        table = [0] * _FEWEST_GATHERED_PAGES
        backends = [*self._wrappers, *(["gathered"] if self._can_gather(len(table)) else [])]
        for backend, tokens in product(backends, (1, 4, 32, 128)):
            chunk = Chunk(
                [0] * tokens, len(table) * PAGE_TOKENS - tokens, [table] * (self._group + 1)
            )
            queries = keys.new_zeros(tokens, self._mixer.query_heads, self._mixer.head_size)
            try:
                self.plan([chunk], backend)  # The first plan compiles.
            except (RuntimeError, OSError) as error:
                cause = str(error).strip().partition("\n")[0].rstrip(".:")
                raise StartupError(
                    f"FlashInfer could not build its {backend} attention with nvcc ({cause})."
                ) from error
            self(queries, keys, values)

    def plan(self, chunks: Sequence[Chunk], backend: str | None = None) -> None:
        tables = [visible_pages(chunk, self._group, self._window) for chunk in chunks]
        backend = backend or self._choose_backend(chunks, len(tables[0]))
        # Each plan goes through one pinned buffer, which the last upload may still be reading.
        self._plan_uploaded.synchronize()
        if backend == "gathered":
            self._planned = self._gathered
            self._planned.plan(chunks[0], tables[0], self._settings)
        else:
            self._planned = self._wrappers[backend]
            self._plan_pages(chunks, tables)
        self._plan_uploaded.record()

    def _choose_backend(self, chunks: Sequence[Chunk], pages: int) -> str:
        backend = faster_backend(chunks, self._window, self._mixer.query_heads, self._sms)
        gathers = backend == "fa3" and len(chunks) == 1 and self._can_gather(pages)
        return "gathered" if gathers else backend

    def _can_gather(self, pages: int) -> bool:
        return _FEWEST_GATHERED_PAGES <= pages <= self._gathered.max_pages

    def _plan_pages(self, chunks: Sequence[Chunk], tables: Sequence[Sequence[int]]) -> None:
        self._planned.plan(
            qo_indptr=_int32([0, *accumulate(len(chunk.tokens) for chunk in chunks)]),
            paged_kv_indptr=_int32([0, *accumulate(map(len, tables))]),
            paged_kv_indices=_int32([*chain.from_iterable(tables)]),
            paged_kv_last_page_len=_int32([(chunk.end - 1) % PAGE_TOKENS + 1 for chunk in chunks]),
            page_size=PAGE_TOKENS,
            **self._settings,
        )

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        output = torch.empty_like(queries)
        self._planned.run(queries, (keys, values), out=output)
        return output


def visible_pages(chunk: Chunk, group: int, window: int | None) -> Sequence[int]:
    """FlashInfer aligns its masks with the last key, so released pages can simply be left out."""
    first_page = first_visible(chunk.start, window) // PAGE_TOKENS
    return chunk.pages[group][first_page : pages_for(chunk.end)]


def faster_backend(chunks: Sequence[Chunk], window: int | None, heads: int, sms: int) -> str:
    """fa3 gives one SM a whole tile of one head's queries. fa2 is slower, but splits the keys."""
    longest = padded_work = work = 0.0
    for chunk in chunks:
        queries = len(chunk.tokens)
        keys = min(chunk.start + (queries + 1) / 2, window or chunk.end)
        longest = max(longest, _TILE_QUERIES * keys)
        padded_work += ceil_div(queries, _TILE_QUERIES) * _TILE_QUERIES * keys * heads
        work += queries * keys * heads
    return "fa3" if max(longest, padded_work / sms) <= _FA2_COST * work / sms else "fa2"


def _int32(values: list[int]) -> Tensor:
    return torch.from_numpy(np.array(values, dtype=np.int32))
