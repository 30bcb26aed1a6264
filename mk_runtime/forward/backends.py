"""Chooses the kernels of the forward pass for a model, a dtype and a device."""

import functools
import logging
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from mk_runtime.errors import StartupError
from mk_runtime.forward.attention.paged import HEAD_SIZES, FlashAttention, scratch_bytes
from mk_runtime.forward.attention.plain import PlainAttention
from mk_runtime.forward.batch import Chunk
from mk_runtime.forward.ops import plain_ops
from mk_runtime.jit import find_nvcc
from mk_runtime.models.spec import ExpertMlp, ModelSpec
from mk_runtime.models.weights import LayerWeights

log = logging.getLogger(__name__)


class Attention(Protocol):
    def warm_up(self, keys: Tensor, values: Tensor) -> None: ...

    def plan(self, chunks: Sequence[Chunk]) -> None:
        """Prepare, once for all the layers of a pool, to attend for these chunks."""

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor: ...


class Ops(Protocol):
    """What `plain_ops` and `fused_ops` both provide."""

    def rotate_and_store(
        self,
        spec: ModelSpec,
        qkv: Tensor,
        qk_norm: Tensor | None,
        cos_sin: Tensor | None,
        slots: Tensor,
        keys: Tensor,
        values: Tensor,
    ) -> Tensor: ...

    def swiglu(self, gate_up: Tensor) -> Tensor: ...

    def choose_experts(self, mlp: ExpertMlp, logits: Tensor) -> tuple[Tensor, Tensor]: ...

    def add_experts(
        self,
        spec: ModelSpec,
        residual: Tensor,
        normed: Tensor,
        layer: LayerWeights,
        chosen: Tensor,
        scores: Tensor,
    ) -> None: ...


def choose_ops(spec: ModelSpec, dtype: torch.dtype, device: torch.device, plain: bool) -> Ops:
    # Tensor descriptors need rows that are a multiple of 16 bytes.
    widths = [spec.hidden_size, *(layer.mlp.width for layer in spec.layers)]
    uneven = any(width % (16 if spec.fp8 else 8) for width in widths)
    if plain or not _is_hopper(device) or dtype != torch.bfloat16 or uneven:
        return plain_ops
    from mk_runtime.forward.ops import fused_ops  # A CPU build of torch comes without Triton.

    return fused_ops


def choose_attention(
    spec: ModelSpec, dtype: torch.dtype, device: torch.device, plain: bool
) -> dict[bool, Attention]:
    """One for each pool that has layers, by their `sliding` flag."""
    pools = sorted({layer.sliding for layer in spec.layers})
    if not plain and _flashinfer_fits(spec, dtype, device):
        return {sliding: FlashAttention(spec, sliding, dtype, device) for sliding in pools}
    return {sliding: PlainAttention(spec, sliding, device) for sliding in pools}


def attention_scratch_bytes(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> int:
    if _flashinfer_fits(spec, dtype, device):
        return sum(scratch_bytes(spec, pool) for pool in {layer.sliding for layer in spec.layers})
    return PlainAttention.scratch_bytes(spec)


def _flashinfer_fits(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> bool:
    fits = _is_hopper(device) and dtype.itemsize == 2 and spec.head_size in HEAD_SIZES
    return fits and _can_compile_flashinfer()


@functools.cache
def _can_compile_flashinfer() -> bool:
    try:
        find_nvcc()
    except StartupError:
        log.warning("FlashInfer needs nvcc, so attention runs in plain PyTorch, which is slower.")
        return False
    return True


def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
