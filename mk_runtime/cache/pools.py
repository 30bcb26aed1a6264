"""The memory that holds keys and values, in pages."""

from collections import namedtuple
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mk_runtime.cache.groups import CacheGroup, cache_groups
from mk_runtime.cache.states import StatePool
from mk_runtime.models.spec import ModelSpec
from mk_runtime.sizes import PAGE_TOKENS as PAGE_TOKENS

PageTables = Sequence[list[int]]
"""A table for each cache group. Entry `i` holds positions from `64 * i`, or is 0 once released."""

ByPool = namedtuple("ByPool", ["full", "sliding"])
"""Public: callers of `Forward` may give this pair wherever a value for each group is wanted."""


@dataclass(frozen=True)
class KvPools:
    spec: ModelSpec
    groups: tuple[CacheGroup, ...]
    tensors: tuple[Tensor, ...]
    """Each `[layer, key or value, page, head, token, dim]`. Page 0 is never handed out."""
    last_hidden: Tensor | None = None
    """For a draft model: the target's hidden state at the last filled position of each page of
    the full group. The entry of the position after it is made from that."""
    states: StatePool | None = None
    """Of the recurrent layers, which are in no group."""

    @staticmethod
    def allocate(
        spec: ModelSpec, pages: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> "KvPools":
        """`pages` has a count for each group, which includes page 0.

        For a model with recurrent layers, the last count is that of the slots for their states.
        """
        groups = cache_groups(spec, dtype)
        shapes = ((len(g.layers), 2, pages[i], *g.page_shape) for i, g in enumerate(groups))
        tensors = tuple(torch.zeros(shape, dtype=dtype, device=device) for shape in shapes)
        if (mixer := spec.delta_net) is None:
            return KvPools(spec, groups, tensors)
        layers = sum(layer.mixer == mixer for layer in spec.layers)
        return KvPools(spec, groups, tensors, states=StatePool(mixer, layers, pages[-1], device))

    @property
    def unit_bytes(self) -> list[int]:
        """Of a page in each group, and then of a state's slot if there are any."""
        slot = [self.states.tensor[:, :, 0].nbytes] if self.states else []
        return [group.page_bytes for group in self.groups] + slot

    @property
    def middle_layer(self) -> int:
        """A prefill may begin once the layers before this one have come from the host."""
        return len(self.spec.layers) // 2

    def place(self, layer: int) -> tuple[int, int]:
        """A layer's group, and its place among that group's layers."""
        group = next(i for i, each in enumerate(self.groups) if layer in each.layers)
        return group, self.groups[group].layers.index(layer)

    def layer(self, index: int) -> tuple[Tensor, Tensor]:
        """A layer's keys and values, each `[page, head, token, dim]`."""
        group, place = self.place(index)
        return self.tensors[group][place, 0], self.tensors[group][place, 1]
