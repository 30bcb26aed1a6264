"""A draft model's weights: a projection of its two inputs, and layers that may have biases."""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor

from mk_runtime.errors import StartupError
from mk_runtime.models.dummy import dummy_weights
from mk_runtime.models.loader.memory import allocate_weights, weight_bytes
from mk_runtime.models.loader.shards import StoredTensor, stored_tensors
from mk_runtime.models.loader.tensor_names import EMBEDDING, HEAD, named_places
from mk_runtime.models.spec import ModelSpec
from mk_runtime.models.weights import LayerWeights, Matrix, Weights

_PROJECTION = "model.fc.weight"
_FLOATS = ("BF16", "F16", "F32")


@dataclass(frozen=True)
class Biased(Matrix):
    """A plain matrix with a bias, which is `[outputs, 1]` so that it is cut as the rows are."""

    bias: Any = None

    @classmethod
    def of(cls, values: Tensor) -> Self:
        return cls(values, bias=values.new_zeros(len(values), 1))

    def linear(self, rows: Tensor) -> Tensor:
        return F.linear(rows, self.values, self.bias[:, 0])

    def add_linear(self, residual: Tensor, rows: Tensor) -> None:
        residual.add_(self.linear(rows))

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, values=change(self.values), bias=change(self.bias))


@dataclass(frozen=True)
class DraftWeights:
    projection: Matrix
    """Makes the first layer's input from a token's embedding and the hidden state before it."""
    model: Weights
    """Its embedding and head are the target's."""
    input_norms: Tensor | None = None
    """`[embedding or hidden state, hidden]`: of the inputs' RMSNorms, which multiply by 1 + it."""


def draft_weight_bytes(spec: ModelSpec, dtype: torch.dtype) -> int:
    return weight_bytes(without_tables(spec), dtype) + 2 * spec.hidden_size**2 * dtype.itemsize


def check_draft_tensors(folder: Path, spec: ModelSpec) -> None:
    """Compares names and shapes with the config. It reads only the files' headers."""
    stored = _own_tensors(folder)
    places = _places(spec, _empty(spec, torch.empty(0, device="meta")), stored)
    for name, tensor in stored.items():
        if name not in places:
            raise tensor.error("is not part of the draft model that config.json describes")
        if tensor.shape != (shape := places[name].shape):
            raise tensor.error(
                f"has the shape {[*tensor.shape]}, but config.json implies {[*shape]}"
            )
        if tensor.dtype not in _FLOATS:
            raise tensor.error(f"is {tensor.dtype}, but it must be {' or '.join(_FLOATS)}")
    if missing := [name for name in places if name not in stored]:
        raise StartupError(f"The draft model in {folder} lacks the tensor {missing[0]}.")


def load_draft_weights(folder: Path, spec: ModelSpec, target: Weights) -> DraftWeights:
    """After `check_draft_tensors`. A bias that the checkpoint lacks is zero."""
    stored, weights = _own_tensors(folder), _empty(spec, target.embedding)
    for name, place in _places(spec, weights, stored).items():
        with safe_open(stored[name].path, framework="pt") as file:
            if not place.copy_(file.get_tensor(name)).isfinite().all():
                raise stored[name].error("holds a value that is not finite")
    return joined_to(target, weights)


def dummy_draft_weights(spec: ModelSpec, target: Weights, seed: int = 1) -> DraftWeights:
    return dummy_around(_with_biases, spec, target, seed)


def dummy_around(
    around: Callable[[Weights], DraftWeights], spec: ModelSpec, target: Weights, seed: int
) -> DraftWeights:
    """`around` adds an empty projection to the layers, and empty norms if the inputs have some."""
    like = target.embedding
    weights = around(dummy_weights(without_tables(spec), like.dtype, like.device, seed))
    generator, norms = torch.Generator(like.device).manual_seed(seed), weights.input_norms
    # The result is as large as an embedding, which is what the layers of dummy weights expect.
    # Without norms, the embedding is too small beside the hidden state to count as an input.
    inputs = spec.hidden_size * (1 if norms is None else 2)
    spread = float(like[:64].float().std()) / inputs**0.5
    weights.projection.values.normal_(0, spread, generator=generator)
    if norms is not None:
        norms.uniform_(-0.5, 0.5, generator=generator)
    return joined_to(target, weights)


def without_tables(spec: ModelSpec) -> ModelSpec:
    return replace(spec, vocab_size=0)


def _empty(spec: ModelSpec, like: Tensor) -> DraftWeights:
    return _with_biases(allocate_weights(without_tables(spec), like.dtype, like.device))


def _with_biases(model: Weights) -> DraftWeights:
    def biased(layer: LayerWeights) -> LayerWeights:
        matrices = {name: each for name, each in vars(layer).items() if type(each) is Matrix}
        changes: dict[str, Any] = {name: Biased.of(each.values) for name, each in matrices.items()}
        return replace(layer, **changes)

    size = len(model.final_norm)
    projection = Biased.of(model.final_norm.new_empty(size, 2 * size))
    return DraftWeights(projection, replace(model, layers=tuple(map(biased, model.layers))))


def joined_to(target: Weights, weights: DraftWeights) -> DraftWeights:
    model = replace(weights.model, embedding=target.embedding, head=target.head)
    return replace(weights, model=model)


def _own_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Some exports add a copy of the target's embedding or head."""
    stored = stored_tensors(Path(folder))
    return {name: each for name, each in stored.items() if name not in (EMBEDDING, HEAD)}


def _places(spec: ModelSpec, weights: DraftWeights, stored: Container[str]) -> dict[str, Tensor]:
    matrices = named_places(spec, weights.model, stored) | {_PROJECTION: weights.projection}
    del matrices[EMBEDDING]
    places = {name: matrix.values for name, matrix in matrices.items()}
    for name, matrix in matrices.items():
        if isinstance(matrix, Biased) and (bias := name.replace(".weight", ".bias")) in stored:
            places[bias] = matrix.bias[:, 0]
    return places
