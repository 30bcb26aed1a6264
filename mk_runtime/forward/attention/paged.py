"""Paged attention through FlashInfer, on Hopper."""

from collections.abc import Sequence
from itertools import accumulate, chain, product

import numpy as np
import torch
from torch import Tensor

from mk_runtime.cache.pools import PAGE_TOKENS, ByPool
from mk_runtime.errors import StartupError
from mk_runtime.forward.batch import Chunk, first_visible, pages_before
from mk_runtime.models.spec import ModelSpec

HEAD_SIZES = (64, 128, 256)
_TILE_QUERIES = 128
_FA2_COST = 2.0
"""The time that fa2 takes for a query and a key, when fa3 takes 1 and both fill the GPU."""
# fa2 splits keys only until it has two tiles an SM. Their float32 results take 35 MB at the most.
_WORKSPACE_BYTES = 64 << 20
_PLAN_BYTES = 30 << 20  # Each of a pool's three FlashInfer wrappers keeps 8 MiB.
_GATHER_BYTES = ByPool(full=288 << 20, sliding=32 << 20)
_FEWEST_GATHERED_PAGES = 32
"""A shorter sequence's pass is nearly bound by its launches, and the copy would add one."""


def scratch_bytes(spec: ModelSpec, sliding: bool) -> int:
    return _WORKSPACE_BYTES + _PLAN_BYTES + _gather_bytes(spec, sliding)


def _gather_bytes(spec: ModelSpec, sliding: bool) -> int:
    """Gathering has been measured only for heads of 128."""
    return _GATHER_BYTES[sliding] if spec.head_size == 128 else 0


class FlashAttention:
    """The attention of one pool's layers."""

    def __init__(
        self, spec: ModelSpec, sliding: bool, dtype: torch.dtype, device: torch.device
    ) -> None:
        # These are slow to import, and only for a GPU.
        from flashinfer import BatchPrefillWithPagedKVCacheWrapper

        from mk_runtime.forward.attention.gathered import GatheredAttention

        self._spec = spec
        self._sliding = sliding
        self._window = spec.window if sliding else None
        self._settings = {
            "num_qo_heads": spec.query_heads,
            "num_kv_heads": spec.kv_heads,
            "head_dim_qk": spec.head_size,
            "causal": True,
            "window_left": -1 if self._window is None else self._window - 1,
            "q_data_type": dtype,
        }
        self._sms = torch.cuda.get_device_properties(device).multi_processor_count
        workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._wrappers = {
            backend: BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend=backend)
            for backend in ("fa2", "fa3")
        }
        self._gathered = GatheredAttention(spec, dtype, workspace, _gather_bytes(spec, sliding))
        self._planned = self._wrappers["fa2"]
        self._plan_uploaded = torch.cuda.Event()

    def warm_up(self, keys: Tensor, values: Tensor) -> None:
        """fa2 has a kernel for each of three tile sizes, and one that merges split keys."""
        table = [0] * _FEWEST_GATHERED_PAGES
        backends = [*self._wrappers, *(["gathered"] if self._can_gather(len(table)) else [])]
        for backend, tokens in product(backends, (1, 4, 32, 128)):
            chunk = Chunk([0] * tokens, len(table) * PAGE_TOKENS - tokens, ByPool(table, table))
            queries = keys.new_zeros(tokens, self._spec.query_heads, self._spec.head_size)
            try:
                self.plan([chunk], backend)  # The first plan compiles.
            except (RuntimeError, OSError) as error:
                cause = str(error).strip().partition("\n")[0].rstrip(".:")
                raise StartupError(
                    f"FlashInfer could not build its {backend} attention with nvcc ({cause})."
                ) from error
            self(queries, keys, values)

    def plan(self, chunks: Sequence[Chunk], backend: str | None = None) -> None:
        tables = [visible_pages(chunk, self._sliding, self._window) for chunk in chunks]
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
        backend = faster_backend(chunks, self._window, self._spec.query_heads, self._sms)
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


def visible_pages(chunk: Chunk, sliding: bool, window: int | None) -> Sequence[int]:
    """FlashInfer aligns its masks with the last key, so released pages can simply be left out."""
    first_page = first_visible(chunk.start, window) // PAGE_TOKENS
    return chunk.pages[sliding][first_page : pages_before(chunk.end)]


def faster_backend(chunks: Sequence[Chunk], window: int | None, heads: int, sms: int) -> str:
    """fa3 gives one SM a whole tile of one head's queries. fa2 is slower, but splits the keys."""
    longest = padded_work = work = 0.0
    for chunk in chunks:
        queries = len(chunk.tokens)
        keys = min(chunk.start + (queries + 1) / 2, window or chunk.end)
        longest = max(longest, _TILE_QUERIES * keys)
        padded_work += -(-queries // _TILE_QUERIES) * _TILE_QUERIES * keys * heads
        work += queries * keys * heads
    return "fa3" if max(longest, padded_work / sms) <= _FA2_COST * work / sms else "fa2"


def _int32(values: list[int]) -> Tensor:
    return torch.from_numpy(np.array(values, dtype=np.int32))
