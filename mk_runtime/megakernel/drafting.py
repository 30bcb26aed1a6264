"""What a draft model's build of the megakernel has that a target's has not."""

from dataclasses import dataclass

from torch import Tensor

from mk_runtime.megakernel.geometry import has_fp8_head
from mk_runtime.models.drafts.weights import DraftWeights
from mk_runtime.models.quantization.compressed_tensors import FP8_ROWS
from mk_runtime.models.quantization.fp8_rows import Fp8Rows
from mk_runtime.models.weights import Matrix

_ROWS_AT_ONCE = 8192


@dataclass(frozen=True)
class Drafting:
    projection: Matrix
    head: Matrix
    """Most of a pass's bytes. A guess need not be exact, so it is an FP8 copy of the target's."""

    @staticmethod
    def of(weights: DraftWeights) -> "Drafting":
        head = weights.model.head
        narrow = _fp8_copy(head) if has_fp8_head(head.shape[1]) else Matrix(head)
        return Drafting(weights.projection, narrow)


def _fp8_copy(head: Tensor) -> Matrix:
    copy = Fp8Rows.empty(head.shape, FP8_ROWS, device=head.device)
    for start in range(0, len(head), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        copy[rows].store(head[rows])
    return copy
