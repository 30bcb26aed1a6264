"""What a draft model's build of the megakernel has that a target's has not."""

from dataclasses import dataclass

from torch import Tensor

from mk_runtime.megakernel.geometry import draft_head_format
from mk_runtime.models.drafts.weights import DraftWeights
from mk_runtime.models.loader.memory import MATRICES
from mk_runtime.models.spec import PLAIN, ModelSpec, WeightFormat
from mk_runtime.models.weights import Matrix

_ROWS_AT_ONCE = 8192


@dataclass(frozen=True)
class Drafting:
    projection: Matrix
    head: Matrix
    """Most of a pass's bytes. A guess need not be exact, so it is an FP8 copy of the target's."""
    input_norms: Tensor | None
    """The launch before a pass applies them."""

    @staticmethod
    def of(spec: ModelSpec, weights: DraftWeights) -> "Drafting":
        head, format = weights.model.head, draft_head_format(spec)
        narrow = Matrix(head) if format == PLAIN else _fp8_copy(head, format)
        return Drafting(weights.projection, narrow, weights.input_norms)


def _fp8_copy(head: Tensor, format: WeightFormat) -> Matrix:
    copy = MATRICES[format.name].empty(head.shape, format, device=head.device)
    for start in range(0, len(head), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        copy[rows].store(head[rows])
    return copy
