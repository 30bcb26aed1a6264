"""E4M3 values with a float32 scale for each square block."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from mk_runtime.models.quantization.fp8_rows import FP8, FP8_MAX, LEAST_SCALE
from mk_runtime.models.quantization.qwen_fp8 import BLOCK
from mk_runtime.models.spec import WeightFormat
from mk_runtime.models.weights import Matrix


class Fp8Blocks(Matrix):
    """Both sides are whole blocks."""

    @classmethod
    def empty(cls, shape: tuple[int, ...], format: WeightFormat, **tensor_options: Any) -> Self:
        *experts, rows, depth = shape
        values = torch.empty(shape, dtype=FP8, device=tensor_options["device"])
        scales = values.new_empty(*experts, rows // BLOCK, depth // BLOCK, dtype=torch.float32)
        return cls(values, scales, format)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {"": self.values, "_scale_inv": self.scales}

    def __getitem__(self, index: int | slice | Tensor) -> Self:
        if self.values.ndim == 3:
            return super().__getitem__(index)
        if isinstance(index, slice):
            start, stop, step = index.indices(len(self.values))
            if step == 1 and start % BLOCK == stop % BLOCK == 0:
                scales = self.scales[start // BLOCK : stop // BLOCK]
                return type(self)(self.values[index], scales, self.format)
        raise IndexError("A matrix with block scales can be cut only between blocks.")

    def pick(self, rows: slice | Tensor) -> Matrix:
        blocks = torch.arange(len(self.values), device=self.values.device)[rows] // BLOCK
        return Matrix(self.values[rows].float() * self.scales[blocks].repeat_interleave(BLOCK, 1))

    def dequantised(self) -> Tensor:
        return self._widened(torch.float32)

    def linear(self, rows: Tensor) -> Tensor:
        return F.linear(rows, self._widened(rows.dtype))

    def add_linear(self, residual: Tensor, rows: Tensor) -> None:
        residual.add_(self.linear(rows))

    def store(self, rows: Tensor) -> None:
        """A block's scale takes its largest magnitude to the format's."""
        blocks = _blocks(rows.to(self.values.device))
        self.scales.copy_(blocks.abs().amax((-3, -1))).div_(FP8_MAX).clamp_(min=LEAST_SCALE)
        _blocks(self.values).copy_(blocks / self.scales[..., None, :, None])

    def _widened(self, dtype: torch.dtype) -> Tensor:
        widened = self.values.to(dtype)
        _blocks(widened).mul_(self.scales[..., None, :, None])
        return widened


def _blocks(matrix: Tensor) -> Tensor:
    """A view as `[..., block of rows, row, block of columns, column]`."""
    return matrix.unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK))
