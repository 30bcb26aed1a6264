"""Sorts a model's layers by the kind of cache that they need."""

from dataclasses import dataclass, replace

import torch

from mk_runtime.models.spec import Attention, ModelSpec
from mk_runtime.sizes import PAGE_TOKENS, pages_for

FULL, SLIDING = 0, 1
"""Places in the list of groups. The prefix cache needs a full group, even one without layers."""


@dataclass(frozen=True)
class CacheGroup:
    """Layers that share a pool of pages, and a page table in each sequence."""

    kind: str
    layers: tuple[int, ...]
    attention: Attention
    dtype: torch.dtype
    hidden_bytes: int = 0
    """Of the hidden state that each page keeps for a draft model."""

    @property
    def is_fp8(self) -> bool:
        return self.dtype == torch.float8_e4m3fn

    @property
    def page_shape(self) -> tuple[int, int, int]:
        return self.attention.kv_heads, PAGE_TOKENS, self.attention.head_size

    @property
    def page_bytes(self) -> int:
        values = len(self.layers) * self.attention.kv_values * PAGE_TOKENS
        return values * self.dtype.itemsize + self.hidden_bytes

    @property
    def window_pages(self) -> int:
        """How many earlier pages the first token of a page can see. 0 without a window."""
        return max(1, pages_for(self.attention.window - 1)) if self.attention.window else 0

    @property
    def least_pages(self) -> int:
        """With a window, a sequence holds that, one page before it and the one being filled."""
        return self.window_pages + 2


def cache_groups(spec: ModelSpec, dtype: torch.dtype) -> tuple[CacheGroup, ...]:
    def group(kind: str, window: int | None) -> CacheGroup:
        mixers = enumerate(layer.mixer for layer in spec.layers)
        layers = (i for i, each in mixers if isinstance(each, Attention) and each.window == window)
        return CacheGroup(kind, tuple(layers), replace(spec.attention, window=window), dtype)

    return group("full", None), *([group("sliding", spec.window)] if spec.window else [])
