"""Products with block-scaled FP8 matrices on Hopper's tensor cores, through cuBLAS."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mk_runtime.forward.ops import row_kernels
from mk_runtime.forward.ops.activations import RoundedRows
from mk_runtime.forward.ops.triton_launch import launch
from mk_runtime.models.quantization.fp8_blocks import Fp8Blocks
from mk_runtime.models.quantization.fp8_rows import FP8
from mk_runtime.models.quantization.qwen_fp8 import BLOCK
from mk_runtime.models.weights import LayerWeights
from mk_runtime.sizes import ceil_div

# cuBLAS reads the scales of both sides in groups of this many.
_SCALE_GROUP = 4


class NativeFp8Blocks(Fp8Blocks):
    """Rounds the inputs to FP8 too, with a scale for each token and block."""

    def linear(self, rows: Tensor | RoundedRows) -> Tensor:
        values, scales, count = quantise_blocks(rows) if isinstance(rows, Tensor) else rows
        product = torch._scaled_mm(
            values, self.values.T, scales.T, self.scales.T, out_dtype=torch.bfloat16
        )
        return product[:count]


def with_native_products(layer: LayerWeights) -> LayerWeights:
    """Shares the layer's memory. Experts have a kernel of their own, which takes any depth."""
    native: dict[str, Any] = {
        name: NativeFp8Blocks(each.values, each.scales, replace(each.format, quantises_inputs=True))
        for name, each in vars(layer).items()
        if isinstance(each, Fp8Blocks)
        and (len(each.shape) == 3 or each.shape[1] % (_SCALE_GROUP * BLOCK) == 0)
    }
    return replace(layer, **native)


def empty_rounded_rows(like: Tensor, rows: int, width: int) -> RoundedRows:
    padded = ceil_div(rows, _SCALE_GROUP) * _SCALE_GROUP
    scales = like.new_empty(width // BLOCK, padded, dtype=torch.float32)
    return RoundedRows(like.new_empty(padded, width, dtype=FP8), scales, rows)


def quantise_blocks(rows: Tensor) -> RoundedRows:
    rounded = empty_rounded_rows(rows, *rows.shape)
    padded, width = rounded.values.shape
    launch(
        row_kernels.quantise_blocks,
        (padded, ceil_div(width, _SCALE_GROUP * BLOCK)),
        rows,
        *rounded,
        WIDTH=width,
        BLOCKS=_SCALE_GROUP,
        num_warps=1,
    )
    return rounded
