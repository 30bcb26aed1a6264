"""The operations of `plain_ops` for BF16 on Hopper: few launches, and none waits for the GPU."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mk_runtime.forward.ops import plain_ops, row_kernels
from mk_runtime.forward.ops import triton_kernels as kernels
from mk_runtime.forward.ops.activations import Activations, RoundedRows, takes_rounded_rows
from mk_runtime.forward.ops.block_products import empty_rounded_rows, with_native_products
from mk_runtime.forward.ops.fused_experts import add_experts, choose_experts
from mk_runtime.forward.ops.triton_launch import Argument, launch, power_of_two
from mk_runtime.models.quantization.fp8_rows import FP8_MAX
from mk_runtime.models.quantization.qwen_fp8 import BLOCK
from mk_runtime.models.spec import Attention, ModelSpec
from mk_runtime.models.weights import Matrix, Weights
from mk_runtime.sizes import PAGE_TOKENS, ceil_div

__all__ = [
    "add_experts",
    "choose_experts",
    "gate_heads",
    "norm",
    "prepared",
    "rotate_and_store",
    "swiglu",
]

_HEAD_BLOCK = 8
_BLOCKS_A_WARP = 4


def prepared(weights: Weights) -> Weights:
    return replace(weights, layers=tuple(map(with_native_products, weights.layers)))


def rotate_and_store(
    mixer: Attention,
    qkv: Tensor,
    qk_norm: Tensor | None,
    cos_sin: Tensor | None,
    kv_scales: Tensor | None,
    slots: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    tokens = qkv.shape[0]
    queries = qkv.new_empty(tokens, mixer.query_heads, mixer.head_size)
    launch(
        kernels.rotate_and_store,
        (tokens, ceil_div(mixer.query_heads + 2 * mixer.kv_heads, _HEAD_BLOCK)),
        qkv,
        qk_norm,
        cos_sin,
        kv_scales,
        slots,
        queries,
        keys,
        values,
        QUERY_HEADS=mixer.query_heads,
        KV_HEADS=mixer.kv_heads,
        HEAD_SIZE=mixer.head_size,
        GATED=mixer.gated,
        TURNED=mixer.head_size if cos_sin is None else 2 * cos_sin.shape[2],
        PAGE_TOKENS=PAGE_TOKENS,
        ADJACENT=mixer.rope is not None and mixer.rope.pairing == "adjacent",
        NORM_EPS=mixer.qk_norm_eps or 0.0,
        FP8_MAX=FP8_MAX,
        HEAD_BLOCK=_HEAD_BLOCK,
        DIM_BLOCK=power_of_two(mixer.head_size),
        num_warps=1,
    )
    return queries


def norm(
    spec: ModelSpec, rows: Tensor, weight: Tensor, reader: Matrix | None = None
) -> Activations:
    (count, width), outputs = rows.shape, torch.empty_like(rows)
    rounded = empty_rounded_rows(rows, count, width) if takes_rounded_rows(reader) else None
    blocks = power_of_two(ceil_div(width, BLOCK))
    launch(
        row_kernels.norm,
        (rounded.values.shape[0] if rounded else count,),
        rows,
        weight,
        outputs,
        *(rounded or (None, None, count)),
        WIDTH=width,
        BLOCKS=blocks,
        EPS=spec.norm_eps,
        CENTRED=spec.centred_norms,
        num_warps=min(ceil_div(blocks, 2 * _BLOCKS_A_WARP), 16),
    )
    return Activations(outputs, rounded)


def swiglu(
    gate_up: Tensor, reader: Matrix | None = None, row_gates: Tensor | None = None
) -> Tensor | RoundedRows:
    return _make_input(reader, gate_up.shape[1] // 2, row_kernels.swiglu, gate_up, row_gates)


def gate_heads(
    heads: Tensor, gates: Tensor, head_norm: Tensor | None, eps: float, reader: Matrix | None = None
) -> Tensor | RoundedRows:
    _, count, size = heads.shape
    if head_norm is not None and size != BLOCK:
        return plain_ops.gate_heads(heads, gates, head_norm, eps)
    return _make_input(
        reader,
        count * size,
        row_kernels.gate_heads,
        heads.contiguous(),
        gates,
        head_norm,
        HEAD_SIZE=size,
        ROW_STRIDE=gates.stride(0),
        HEAD_STRIDE=gates.stride(1),
        EPS=eps,
    )


def _make_input(
    reader: Matrix | None,
    width: int,
    kernel: Any,
    rows: Tensor,
    *more: Tensor | None,
    **constants: float,
) -> Tensor | RoundedRows:
    """Run one of `row_kernels`, to give rows of that width in the form that `reader` takes."""
    count = rows.shape[0]
    made: Tensor | RoundedRows
    if takes_rounded_rows(reader):
        made = empty_rounded_rows(rows, count, width)
        targets: tuple[Argument, ...] = None, *made
        count = made.values.shape[0]
    else:
        made = rows.new_empty(count, width)
        targets = made, None, None, count
    constants |= {"WIDTH": width, "BLOCKS": _BLOCKS_A_WARP, "num_warps": 1}
    launch(
        kernel, (count, ceil_div(width, _BLOCKS_A_WARP * BLOCK)), rows, *more, *targets, **constants
    )
    return made
