"""E4M3 values with a float32 scale for each row."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from mk_runtime.models.spec import WeightFormat
from mk_runtime.models.weights import Matrix

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max
LEAST_SCALE = 1e-20
"""The megakernel divides by scales, so a row whose scale is below this counts as zeros."""


class Fp8Rows(Matrix):
    @classmethod
    def empty(cls, shape: tuple[int, ...], format: WeightFormat, **tensor_options: Any) -> Self:
        values = torch.empty(shape, dtype=FP8, device=tensor_options["device"])
        return cls(values, values.new_empty(*shape[:-1], 1, dtype=torch.float32), format)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {"": self.values, "_scale": self.scales}

    def dequantised(self) -> Tensor:
        return self.values.float() * self.scales

    def linear(self, rows: Tensor) -> Tensor:
        """FP8 values are exact in any wider type, so the scales are applied to the result."""
        return F.linear(rows, self.values.to(rows.dtype)).mul_(self.scales.T)

    def add_linear(self, residual: Tensor, rows: Tensor) -> None:
        residual.add_(self.linear(rows))

    def store(self, rows: Tensor) -> None:
        """A row's scale takes its largest magnitude to the format's."""
        rows = rows.to(self.values.device)
        peaks = rows.abs().amax(-1, keepdim=True).float()
        self.values.copy_(rows / self.scales.copy_((peaks / FP8_MAX).clamp_(min=LEAST_SCALE)))

    def finish_loading(self) -> None:
        if (vanishing := self.scales.abs() < LEAST_SCALE).any():
            self.values.view(torch.uint8).masked_fill_(vanishing, 0)
            self.scales.masked_fill_(vanishing, LEAST_SCALE)
