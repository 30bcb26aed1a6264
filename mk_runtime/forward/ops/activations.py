"""The inputs of products. The kernel that makes them may also round them to FP8."""

from typing import Any, NamedTuple

from torch import Tensor

from mk_runtime.models.weights import Matrix


class RoundedRows(NamedTuple):
    """FP8 rows with a scale for each block of 128 values."""

    values: Tensor
    """With rows of zeros after the first `rows`, as cuBLAS needs."""
    scales: Tensor
    """`[block, row]`"""
    rows: int


def takes_rounded_rows(matrix: Matrix | None) -> bool:
    return bool(matrix and matrix.format.scale_block and matrix.format.quantises_inputs)


class Activations(NamedTuple):
    """Rows that several matrices may read, each in the form that it takes."""

    rows: Tensor
    rounded: RoundedRows | None = None

    def times(self, matrix: Matrix) -> Tensor:
        inputs: Any = self.rounded if self.rounded and takes_rounded_rows(matrix) else self.rows
        return matrix.linear(inputs)
