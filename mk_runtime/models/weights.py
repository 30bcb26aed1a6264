"""The one copy of a model's weights. Every matrix is contiguous and `[outputs, inputs]`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from mk_runtime.models.spec import PLAIN, WeightFormat


@dataclass(frozen=True)
class Matrix:
    """A matrix in the plain format. Other formats are subclasses. Experts add a leading axis."""

    values: Tensor
    scales: Any = None
    """A tensor whose shape the format decides, or None in the plain one."""
    format: WeightFormat = PLAIN

    @classmethod
    def empty(cls, shape: tuple[int, ...], format: WeightFormat, **tensor_options: Any) -> Self:
        return cls(torch.empty(shape, **tensor_options))

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def tensors(self) -> dict[str, Tensor]:
        """By the suffix that a checkpoint adds to the matrix's name."""
        return {"": self.values}

    def __getitem__(self, index: int | slice | Tensor) -> Self:
        return self._map(lambda tensor: tensor[index])

    def __iter__(self) -> Iterator[Self]:
        return map(self.__getitem__, range(len(self.values)))

    def pick(self, rows: slice | Tensor) -> "Matrix":
        """Any rows, for reading only: a format that cannot be cut there returns a copy."""
        return self[rows]

    def rows(self) -> Self:
        return self._map(lambda tensor: tensor.view(-1, tensor.shape[-1]))

    def split(self, *heights: int) -> list[Self]:
        return [self[start:stop] for start, stop in pairwise([0, *accumulate(heights)])]

    def halves(self) -> list[Self]:
        return self.split(*[len(self.values) // 2] * 2)

    def dequantised(self) -> Tensor:
        return self.values.float()

    def linear(self, rows: Tensor) -> Tensor:
        return F.linear(rows, self.values)

    def add_linear(self, residual: Tensor, rows: Tensor) -> None:
        residual.addmm_(rows, self.values.T)

    def store(self, rows: Tensor) -> None:
        self.values.copy_(rows)

    def finish_loading(self) -> None:
        """Called once a checkpoint has filled `tensors`."""

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        scales = None if self.scales is None else change(self.scales)
        return type(self)(change(self.values), scales, self.format)


@dataclass(frozen=True)
class DeltaNetWeights:
    """A token's decay is `exp(-exp(log_rate) * softplus(step + step_bias))`."""

    convolution: Tensor
    """`[channel, 1, token]`, oldest token first."""
    step_and_beta: Tensor
    """`[2 * value heads, hidden]`"""
    step_bias: Tensor
    log_rate: Tensor
    """This and `step_bias` are float32."""
    head_norm: Tensor


@dataclass(frozen=True)
class LayerWeights:
    norm: Tensor
    qkv: Matrix
    """The mixer's `projections`: for attention, all query heads, then all keys, then all values."""
    attention_out: Matrix
    gate_up: Matrix
    """`[2 * width, hidden]`, gate rows first."""
    down: Matrix
    qk_norm: Tensor | None = None
    """`[query or key, head size]`"""
    mlp_norm: Tensor | None = None
    """Sequential blocks only."""
    router: Tensor | None = None
    kv_scales: Tensor | None = None
    """Float32 `[key or value]`. An FP8 cache holds keys and values divided by these."""
    delta_net: DeltaNetWeights | None = None
    shared_gate_up: Matrix | None = None
    shared_down: Matrix | None = None
    shared_gate: Tensor | None = None
    """`[1, hidden]`"""

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        shared = (each for each in (self.shared_gate_up, self.shared_down) if each is not None)
        return self.qkv, self.attention_out, self.gate_up, self.down, *shared


@dataclass(frozen=True)
class Weights:
    embedding: Tensor
    layers: tuple[LayerWeights, ...]
    final_norm: Tensor
    head: Tensor
    """The embedding itself when the head is tied."""
