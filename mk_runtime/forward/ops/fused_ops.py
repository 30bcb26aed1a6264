"""The operations of `plain_ops` for BF16 on Hopper: few launches, and none waits for the GPU."""

from dataclasses import replace

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from mk_runtime.forward.batch import FEW_TOKENS
from mk_runtime.forward.ops import expert_kernels
from mk_runtime.forward.ops import triton_kernels as kernels
from mk_runtime.forward.ops.block_products import with_native_products
from mk_runtime.forward.ops.triton_launch import launch
from mk_runtime.models.quantization.fp8_rows import FP8, FP8_MAX, LEAST_SCALE
from mk_runtime.models.spec import Attention, ExpertMlp
from mk_runtime.models.weights import LayerWeights, Matrix, Weights
from mk_runtime.sizes import PAGE_TOKENS, ceil_div

_HEAD_BLOCK = 8
_COLUMN_BLOCK = 1024
_TOKEN_BLOCK = 1024
# One tile serves every batch: on an H100, no other that we tried was over 5% faster at any size.
_TILE_ROWS, _TILE_COLUMNS, _TILE_DEPTH = 128, 256, 64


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
        TURNED=mixer.head_size if cos_sin is None else 2 * cos_sin.shape[2],
        PAGE_TOKENS=PAGE_TOKENS,
        ADJACENT=mixer.rope is not None and mixer.rope.pairing == "adjacent",
        NORM_EPS=mixer.qk_norm_eps or 0.0,
        FP8_MAX=FP8_MAX,
        HEAD_BLOCK=_HEAD_BLOCK,
        DIM_BLOCK=_power_of_two(mixer.head_size),
        num_warps=1,
    )
    return queries


def swiglu(gate_up: Tensor) -> Tensor:
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    output = gate_up.new_empty(rows, width)
    grid = rows, ceil_div(width, _COLUMN_BLOCK)
    launch(kernels.swiglu, grid, gate_up, output, WIDTH=width, BLOCK=_COLUMN_BLOCK)
    return output


def choose_experts(mlp: ExpertMlp, logits: Tensor) -> tuple[Tensor, Tensor]:
    chosen = logits.new_empty(logits.shape[0], mlp.top_k, dtype=torch.int32)
    scores = logits.new_empty(chosen.shape)
    launch(
        expert_kernels.choose_experts,
        (logits.shape[0],),
        logits,
        chosen,
        scores,
        EXPERTS=mlp.experts,
        TOP_K=mlp.top_k,
        SOFTMAX=mlp.scoring == "softmax",
        RENORMALISE=mlp.renormalise,
        EXPERT_BLOCK=_power_of_two(mlp.experts),
        num_warps=1,
    )
    return chosen, scores


def add_experts(
    residual: Tensor, normed: Tensor, layer: LayerWeights, chosen: Tensor, scores: Tensor
) -> None:
    (tokens, top_k), (experts, hidden, _) = chosen.shape, layer.down.shape
    lists, counts = chosen.new_empty(experts, tokens), chosen.new_empty(experts)
    launch(
        expert_kernels.list_choices,
        (experts,),
        chosen,
        tokens,
        lists,
        counts,
        TOP_K=top_k,
        TOKEN_BLOCK=_TOKEN_BLOCK,
        RANK_BLOCK=_power_of_two(top_k),
        num_warps=16,
    )
    inner = _project(normed, layer.gate_up, lists, counts, choices_a_row=top_k, parts=2)
    rows = _project(inner, layer.down, lists, counts, choices_a_row=1, parts=1)
    launch(
        expert_kernels.add_weighted_rows,
        (tokens, ceil_div(hidden, _COLUMN_BLOCK)),
        residual,
        rows,
        scores,
        HIDDEN=hidden,
        TOP_K=top_k,
        BLOCK=_COLUMN_BLOCK,
    )


def _project(
    inputs: Tensor, matrices: Matrix, lists: Tensor, counts: Tensor, choices_a_row: int, parts: int
) -> Tensor:
    (experts, tokens), (rows, depth) = lists.shape, inputs.shape
    choices = rows * choices_a_row
    width, columns = matrices.shape[1] // parts, _TILE_COLUMNS // parts
    outputs = inputs.new_empty(choices, width)
    input_scales = None
    if matrices.format.quantises_inputs and tokens > FEW_TOKENS:
        inputs, input_scales = _quantise_rows(inputs)
    blocks = TensorDescriptor(
        matrices.values,
        shape=[experts * parts, width, depth],
        strides=[width * depth, depth, 1],
        block_shape=[parts, columns, _TILE_DEPTH * (2 if inputs.dtype == FP8 else 1)],
    )
    most_tiles = choices // _TILE_ROWS + min(experts, choices)
    launch(
        expert_kernels.project,
        (most_tiles * ceil_div(width, columns),),
        inputs,
        input_scales,
        blocks,
        matrices.scales,
        outputs,
        lists,
        counts,
        tokens,
        EXPERTS=experts,
        INPUTS=depth,
        OUTPUTS=width,
        CHOICES_A_ROW=choices_a_row,
        EXPERT_BLOCK=_power_of_two(experts),
        SCALE_BLOCK=matrices.format.scale_block,
        ROWS=_TILE_ROWS,
        num_warps=8,
        num_stages=4,
    )
    return outputs


def _quantise_rows(inputs: Tensor) -> tuple[Tensor, Tensor]:
    rows, width = inputs.shape
    values = torch.empty_like(inputs, dtype=FP8)
    scales = inputs.new_empty(rows, dtype=torch.float32)
    launch(
        kernels.quantise_rows,
        (rows,),
        inputs,
        values,
        scales,
        WIDTH=width,
        BLOCK=_power_of_two(width),
        FP8_MAX=FP8_MAX,
        LEAST_SCALE=LEAST_SCALE,
    )
    return values, scales


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
