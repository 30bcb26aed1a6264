"""Chooses the kernels of the forward pass for a model, a dtype and a device."""

from collections.abc import Sequence
from types import ModuleType
from typing import Protocol

import torch
from torch import Tensor

from mk_runtime.cache.groups import CacheGroup
from mk_runtime.forward.attention.late_start import LateStartAttention
from mk_runtime.forward.attention.paged import HEAD_SIZES, FlashAttention, scratch_bytes
from mk_runtime.forward.attention.plain import PlainAttention
from mk_runtime.forward.batch import Chunk
from mk_runtime.forward.delta_net import plain as plain_delta_net
from mk_runtime.forward.ops import plain_ops
from mk_runtime.models.spec import DeltaNet, ModelSpec


class AttentionBackend(Protocol):
    def warm_up(self, keys: Tensor, values: Tensor) -> None: ...

    def plan(self, chunks: Sequence[Chunk]) -> None:
        """Prepare, once for all the layers of a cache group, to attend for these chunks."""

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor: ...


def choose_ops(
    spec: ModelSpec, dtype: torch.dtype, device: torch.device, plain: bool
) -> ModuleType:
    """`plain_ops` or `fused_ops`, which have the same functions."""
    # Tensor descriptors need rows that are a multiple of 16 bytes.
    widths = [spec.hidden_size, *(layer.mlp.width for layer in spec.layers)]
    uneven = any(width % (16 if spec.quantization else 8) for width in widths)
    if plain or not _is_hopper(device) or dtype != torch.bfloat16 or uneven:
        return plain_ops
    from mk_runtime.forward.ops import fused_ops  # A CPU build of torch comes without Triton.

    return fused_ops


def choose_delta_net_ops(
    mixer: DeltaNet, dtype: torch.dtype, device: torch.device, plain: bool
) -> ModuleType:
    fits = dtype == torch.bfloat16 and mixer.key_size == mixer.value_size == 128
    if plain or not fits or not _is_hopper(device):
        return plain_delta_net
    from mk_runtime.forward.delta_net import fused

    return fused


def choose_attention(
    groups: Sequence[CacheGroup], dtype: torch.dtype, device: torch.device, plain: bool
) -> dict[int, AttentionBackend]:
    """One for each group that has layers."""

    def backend(group: CacheGroup, index: int) -> AttentionBackend:
        if plain or not _flashinfer_fits(group, dtype, device):
            return PlainAttention(group, index, device)
        fast = FlashAttention(group, index, device)
        return LateStartAttention(fast, group, index, device) if group.attention.first_key else fast

    return {index: backend(group, index) for index, group in enumerate(groups) if group.layers}


def attention_scratch_bytes(
    groups: Sequence[CacheGroup], dtype: torch.dtype, device: torch.device
) -> int:
    plain = PlainAttention.scratch_bytes(groups[0].attention)
    if not _flashinfer_fits(groups[0], dtype, device):
        return plain
    fast = sum(scratch_bytes(group) for group in groups if group.layers)
    return fast + plain if groups[0].attention.first_key else fast


def _flashinfer_fits(group: CacheGroup, dtype: torch.dtype, device: torch.device) -> bool:
    mixer = group.attention
    if mixer.first_key and not mixer.window:  # `LateStartAttention` would redo every query.
        return False
    return dtype == torch.bfloat16 and mixer.head_size in HEAD_SIZES and _is_hopper(device)


def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
