"""Pools whose pages hold a draft model's KV beside the target's.

The prefix cache, preemption and the host tier then need to know nothing of the draft model.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from mk_runtime.cache.groups import FULL, CacheGroup, cache_groups
from mk_runtime.cache.pools import KvPools
from mk_runtime.models.spec import ModelSpec


class SharedPools(NamedTuple):
    whole: KvPools
    target: KvPools
    """A view of `whole`, which looks as it would without a draft model."""
    draft: KvPools


def shared_groups(
    target: ModelSpec, draft: ModelSpec, kv_dtype: torch.dtype, dtype: torch.dtype
) -> tuple[CacheGroup, ...]:
    full, *others = cache_groups(_stacked(target, draft), kv_dtype)
    return replace(full, hidden_bytes=target.hidden_size * dtype.itemsize), *others


def allocate_shared_pools(
    target: ModelSpec,
    draft: ModelSpec,
    pages: Sequence[int],
    kv_dtype: torch.dtype,
    dtype: torch.dtype,
    device: torch.device,
) -> SharedPools:
    whole = replace(
        KvPools.allocate(_stacked(target, draft), pages, kv_dtype, device),
        groups=shared_groups(target, draft, kv_dtype, dtype),
        last_hidden=torch.zeros(pages[FULL], target.hidden_size, dtype=dtype, device=device),
    )

    def view(spec: ModelSpec, comes_first: bool) -> KvPools:
        groups, tensors = cache_groups(spec, kv_dtype), []
        for group, pool in zip(groups, whole.tensors, strict=False):
            start = 0 if comes_first else len(pool) - len(group.layers)
            tensors.append(pool[start : start + len(group.layers)])
        states = whole.states if spec.delta_net else None
        return replace(whole, spec=spec, groups=groups, tensors=tuple(tensors), states=states)

    return SharedPools(whole, view(target, comes_first=True), view(draft, comes_first=False))


def _stacked(target: ModelSpec, draft: ModelSpec) -> ModelSpec:
    return replace(target, layers=target.layers + draft.layers)
