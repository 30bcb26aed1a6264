"""Sequences with random KV in shuffled pages, for running the kernel without a prefill."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from mk_runtime.cache.pools import PAGE_TOKENS, ByPool, KvPools, PageTables
from mk_runtime.forward.batch import first_visible, pages_before
from mk_runtime.megakernel.state import StepState
from mk_runtime.models.spec import ModelSpec


@dataclass(frozen=True)
class Context:
    length: int
    pages: PageTables


def _held_pages(length: int, steps: int, window: int | None) -> range:
    return range(first_visible(length, window) // PAGE_TOKENS, pages_before(length + steps))


def pages_needed(spec: ModelSpec, lengths: Sequence[int], steps: int) -> ByPool[int]:
    def count(window: int | None) -> int:
        return 1 + sum(len(_held_pages(length, steps, window)) for length in lengths)

    return ByPool(count(None), count(spec.window))


def random_pools(
    spec: ModelSpec, pages: ByPool[int], dtype: torch.dtype, device: torch.device, seed: int = 0
) -> KvPools:
    pools = KvPools.allocate(spec, pages, dtype, device)
    generator = torch.Generator(device).manual_seed(seed)
    for tensor in pools.tensors:
        tensor.normal_(generator=generator)
    return pools


def make_contexts(
    pools: KvPools, lengths: Sequence[int], steps: int, seed: int = 0
) -> list[Context]:
    """Gives each sequence pages of its own, with room to decode `steps` tokens."""
    shuffle = random.Random(seed).sample
    free = [shuffle(range(1, tensor.shape[2]), tensor.shape[2] - 1) for tensor in pools.tensors]

    def table(length: int, sliding: bool) -> list[int]:
        held = _held_pages(length, steps, pools.spec.window if sliding else None)
        return [0] * held.start + [free[sliding].pop() for _ in held]

    return [Context(n, ByPool(table(n, False), table(n, True))) for n in lengths]


def load_batch(state: StepState, contexts: Sequence[Context | None]) -> None:
    """Puts each context into the column of its index. None leaves a column idle."""
    positions = torch.full(state.positions.shape, -1)
    for column, context in enumerate(contexts):
        if context is not None:
            positions[column] = context.length
            for tables, pages in zip(state.page_tables, context.pages, strict=True):
                tables[column, : len(pages)] = torch.tensor(pages)
    state.positions.copy_(positions)


def place_drafts(state: StepState, lengths: Sequence[int]) -> None:
    """Gives each row that many positions, its own included. Their tokens are left to the caller."""
    rows, most = len(lengths), max(lengths)
    draft_index = torch.arange(most, device=state.positions.device)[:, None]
    wanted = (draft_index < draft_index.new_tensor(lengths)) & (state.positions[:rows] >= 0)
    state.positions[: rows * most] = (
        (state.positions[:rows] + draft_index).where(wanted, -1).flatten()
    )


def only_experts(chosen: torch.Tensor, experts: int) -> torch.Tensor:
    """The `allowed_experts` that leaves each router no choice but `chosen[..., :]`."""
    allowed = chosen.new_zeros((*chosen.shape[:-1], experts), dtype=torch.bool)
    return allowed.scatter_(-1, chosen.long(), True)
