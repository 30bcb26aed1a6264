"""Products with block-scaled FP8 matrices on Hopper's tensor cores, through cuBLAS."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mk_runtime.forward.ops import triton_kernels as kernels
from mk_runtime.forward.ops.triton_launch import launch
from mk_runtime.models.quantization.fp8_blocks import Fp8Blocks
from mk_runtime.models.quantization.fp8_rows import FP8, FP8_MAX, LEAST_SCALE
from mk_runtime.models.quantization.qwen_fp8 import BLOCK
from mk_runtime.models.weights import LayerWeights
from mk_runtime.sizes import ceil_div

# cuBLAS reads the scales of both sides in groups of this many.
_SCALE_GROUP = 4


class NativeFp8Blocks(Fp8Blocks):
    """Rounds the inputs to FP8 too, with a scale for each token and block."""

    def linear(self, rows: Tensor) -> Tensor:
        values, scales = quantise_blocks(rows)
        product = torch._scaled_mm(
            values, self.values.T, scales.T, self.scales.T, out_dtype=rows.dtype
        )
        return product[: len(rows)]


def with_native_products(layer: LayerWeights) -> LayerWeights:
    """Shares the layer's memory. The experts have a kernel of their own."""
    native: dict[str, Any] = {
        name: NativeFp8Blocks(each.values, each.scales, each.format)
        for name, each in vars(layer).items()
        if isinstance(each, Fp8Blocks)
        and len(each.shape) == 2
        and each.shape[1] % (_SCALE_GROUP * BLOCK) == 0
    }
    return replace(layer, **native)


def quantise_blocks(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Values padded with rows of zeros to a whole group, and scales as `[block, row]`."""
    count, width = rows.shape
    padded = ceil_div(count, _SCALE_GROUP) * _SCALE_GROUP
    values = rows.new_empty(padded, width, dtype=FP8)
    scales = rows.new_empty(width // BLOCK, padded, dtype=torch.float32)
    launch(
        kernels.quantise_blocks,
        (padded, width // (_SCALE_GROUP * BLOCK)),
        rows,
        values,
        scales,
        count,
        WIDTH=width,
        BLOCK=BLOCK,
        GROUP=_SCALE_GROUP,
        FP8_MAX=FP8_MAX,
        LEAST_SCALE=LEAST_SCALE,
        num_warps=1,
    )
    return values, scales
