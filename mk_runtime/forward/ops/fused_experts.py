"""The experts' part of `fused_ops`."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from mk_runtime.forward.batch import FEW_TOKENS
from mk_runtime.forward.ops import expert_kernels, triton_kernels
from mk_runtime.forward.ops.activations import Activations, takes_rounded_rows
from mk_runtime.forward.ops.block_products import quantise_blocks
from mk_runtime.forward.ops.triton_launch import launch, power_of_two
from mk_runtime.models.quantization.fp8_rows import FP8, FP8_MAX, LEAST_SCALE
from mk_runtime.models.spec import ExpertMlp
from mk_runtime.models.weights import LayerWeights, Matrix
from mk_runtime.sizes import ceil_div

_COLUMN_BLOCK = 1024
_TOKEN_BLOCK = 1024
_TILE_DEPTH = 64
"""Twice as much with FP8 inputs, which makes one block of scales."""


class _Tile(NamedTuple):
    rows: int
    columns: int
    options: dict[str, int]


# One tile serves every batch: on an H100, no other that we tried was over 5% faster at any size.
_TILE = _Tile(128, 256, {"num_warps": 8, "num_stages": 4})
# Block scales take a second accumulator. Three of these share an SM, and take turns to multiply.
_BLOCK_TILE = _Tile(64, 128, {"num_warps": 4, "num_stages": 3, "maxnreg": 168})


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
        EXPERT_BLOCK=power_of_two(mlp.experts),
        num_warps=1,
    )
    return chosen, scores


def add_experts(
    residual: Tensor, normed: Activations, layer: LayerWeights, chosen: Tensor, scores: Tensor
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
        RANK_BLOCK=power_of_two(top_k),
        num_warps=16,
    )
    inner = _project(normed, layer.gate_up, lists, counts, choices_a_row=top_k, parts=2)
    rows = _project(Activations(inner), layer.down, lists, counts, choices_a_row=1, parts=1)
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
    inputs: Activations,
    matrices: Matrix,
    lists: Tensor,
    counts: Tensor,
    choices_a_row: int,
    parts: int,
) -> Tensor:
    (experts, tokens), (rows, depth) = lists.shape, inputs.rows.shape
    tile, values, scales = _TILE, inputs.rows, None
    if takes_rounded_rows(matrices):
        tile, (values, scales, _) = _BLOCK_TILE, inputs.rounded or quantise_blocks(values)
    elif matrices.format.quantises_inputs and tokens > FEW_TOKENS:
        values, scales = _quantise_rows(values)
    choices = rows * choices_a_row
    width, columns = matrices.shape[1] // parts, tile.columns // parts
    outputs = inputs.rows.new_empty(choices, width)
    blocks = TensorDescriptor(
        matrices.values,
        shape=[experts * parts, width, depth],
        strides=[width * depth, depth, 1],
        block_shape=[parts, columns, _TILE_DEPTH * (2 if values.dtype == FP8 else 1)],
    )
    most_tiles = choices // tile.rows + min(experts, choices)
    launch(
        expert_kernels.project,
        (most_tiles * ceil_div(width, columns),),
        values,
        scales,
        blocks,
        matrices.scales,
        outputs,
        lists,
        counts,
        tokens,
        values.shape[0],
        EXPERTS=experts,
        INPUTS=depth,
        OUTPUTS=width,
        CHOICES_A_ROW=choices_a_row,
        EXPERT_BLOCK=power_of_two(experts),
        SCALE_BLOCK=matrices.format.scale_block,
        ROWS=tile.rows,
        **tile.options,
    )
    return outputs


def _quantise_rows(inputs: Tensor) -> tuple[Tensor, Tensor]:
    rows, width = inputs.shape
    values = torch.empty_like(inputs, dtype=FP8)
    scales = inputs.new_empty(rows, dtype=torch.float32)
    launch(
        triton_kernels.quantise_rows,
        (rows,),
        inputs,
        values,
        scales,
        WIDTH=width,
        BLOCK=power_of_two(width),
        FP8_MAX=FP8_MAX,
        LEAST_SCALE=LEAST_SCALE,
    )
    return values, scales
