"""Sequences with random KV and states, for running the kernel without a prefill."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from mk_runtime.cache.groups import cache_groups
from mk_runtime.cache.pools import KvPools, PageTables
from mk_runtime.cache.states import SequenceState
from mk_runtime.errors import StartupError
from mk_runtime.forward.batch import first_visible
from mk_runtime.megakernel.journals import Journals
from mk_runtime.megakernel.state import StepState
from mk_runtime.models.spec import ExpertMlp, ModelSpec
from mk_runtime.sizes import MAX_COLUMNS, PAGE_TOKENS, pages_for

_STATE_SPREAD = 0.05


@dataclass(frozen=True)
class Context:
    length: int
    pages: PageTables
    slot: int = 0
    """Of its recurrent state."""


def _held_pages(length: int, steps: int, window: int | None) -> range:
    return range(first_visible(length, window) // PAGE_TOKENS, pages_for(length + steps))


def pages_needed(spec: ModelSpec, lengths: Sequence[int], steps: int) -> list[int]:
    windows = (group.attention.window for group in cache_groups(spec, torch.bfloat16))
    pages = [1 + sum(len(_held_pages(n, steps, window)) for n in lengths) for window in windows]
    return [*pages, 1 + len(lengths)] if spec.delta_net else pages


def random_pools(
    spec: ModelSpec, pages: Sequence[int], dtype: torch.dtype, device: torch.device, seed: int = 0
) -> KvPools:
    pools = KvPools.allocate(spec, pages, dtype, device)
    generator = torch.Generator(device).manual_seed(seed)
    for index in sorted(index for group in pools.groups for index in group.layers):
        for plane in pools.layer(index):
            plane.copy_(torch.randn(plane.shape, generator=generator, device=device))
    if pools.states:
        pools.states.tensor.normal_(0, _STATE_SPREAD, generator=generator)
        pools.states.tails.copy_((pools.states.tails / _STATE_SPREAD).bfloat16())
    return pools


def make_contexts(
    pools: KvPools, lengths: Sequence[int], steps: int, seed: int = 0
) -> list[Context]:
    """Gives each sequence pages of its own, with room to decode `steps` tokens."""
    shuffle = random.Random(seed).sample
    free = [shuffle(range(1, tensor.shape[2]), tensor.shape[2] - 1) for tensor in pools.tensors]

    def table(length: int, group: int) -> list[int]:
        held = _held_pages(length, steps, pools.groups[group].attention.window)
        return [0] * held.start + [free[group].pop() for _ in held]

    return [
        Context(n, [table(n, group) for group in range(len(free))], slot)
        for slot, n in enumerate(lengths, 1)
    ]


def load_batch(
    state: StepState, contexts: Sequence[Context | None], journals: Journals | None = None
) -> None:
    """Puts each context into the column of its index. None leaves a column idle."""
    positions = torch.full(state.positions.shape, -1)
    for column, context in enumerate(contexts):
        if context is not None:
            positions[column] = context.length
            for tables, pages in zip(state.page_tables, context.pages, strict=False):
                tables[column, : len(pages)] = torch.tensor(pages)
    state.positions.copy_(positions)
    if journals:
        states = [SequenceState(each.slot, each.length) if each else None for each in contexts]
        journals.seat(states, positions[: len(states)].tolist())


def place_drafts(state: StepState, lengths: Sequence[int]) -> None:
    """Gives each row that many positions, its own included. Their tokens are left to the caller."""
    rows, most = len(lengths), max(lengths)
    draft_index = torch.arange(most, device=state.positions.device)[:, None]
    wanted = (draft_index < draft_index.new_tensor(lengths)) & (state.positions[:rows] >= 0)
    state.positions[: rows * most] = (
        (state.positions[:rows] + draft_index).where(wanted, -1).flatten()
    )


def first_experts(spec: ModelSpec, count: int, device: torch.device) -> torch.Tensor:
    """The `allowed_experts` under which tokens share experts, as real neighbouring ones do."""
    mlp = next((layer.mlp for layer in spec.layers if isinstance(layer.mlp, ExpertMlp)), None)
    if mlp is None or not mlp.top_k <= count <= mlp.experts:
        raise StartupError(
            "An expert pool must lie between the model's top-k and its expert count."
        )
    allowed = torch.arange(mlp.experts, device=device) < count
    return allowed.repeat(len(spec.layers), MAX_COLUMNS, 1)


def only_experts(chosen: torch.Tensor, experts: int) -> torch.Tensor:
    """The `allowed_experts` that leaves each router no choice but `chosen[..., :]`."""
    allowed = chosen.new_zeros((*chosen.shape[:-1], experts), dtype=torch.bool)
    return allowed.scatter_(-1, chosen.long(), True)
