"""The weights of Qwen's MTP layer, which lie among the target's in its checkpoint."""

from collections.abc import Container
from pathlib import Path

import torch

from mk_runtime.models.checkpoint import match_tensors, read_tensors
from mk_runtime.models.drafts.qwen_mtp import LAYER, PREFIX
from mk_runtime.models.drafts.weights import DraftWeights, dummy_around, joined_to, without_tables
from mk_runtime.models.loader.memory import allocate_weights
from mk_runtime.models.loader.shards import StoredTensor, stored_tensors
from mk_runtime.models.loader.tensor_names import layer_places
from mk_runtime.models.spec import ModelSpec
from mk_runtime.models.weights import Matrix, Weights


def check_mtp_tensors(folder: Path, spec: ModelSpec) -> None:
    """Compares names and shapes with the config. It reads only the files' headers."""
    model = allocate_weights(without_tables(spec), torch.bfloat16, torch.device("meta"))
    stored = _own_tensors(folder)
    match_tensors(folder, spec, stored, mtp_places(spec, _around(model), stored), model)


def load_mtp_weights(folder: Path, spec: ModelSpec, target: Weights) -> DraftWeights:
    model = allocate_weights(without_tables(spec), target.head.dtype, target.head.device)
    stored, weights = _own_tensors(folder), _around(model)
    places = match_tensors(folder, spec, stored, mtp_places(spec, weights, stored), model)
    read_tensors(stored, places, model, "Loading the MTP layer")
    return joined_to(target, weights)


def dummy_mtp_weights(spec: ModelSpec, target: Weights, seed: int = 1) -> DraftWeights:
    return dummy_around(_around, spec, target, seed)


def mtp_places(spec: ModelSpec, weights: DraftWeights, stored: Container[str]) -> dict[str, Matrix]:
    """Where each tensor of the checkpoint belongs. `stored` decides between spellings."""
    assert weights.input_norms is not None
    outer = {
        "pre_fc_norm_embedding": Matrix(weights.input_norms[0]),
        "pre_fc_norm_hidden": Matrix(weights.input_norms[1]),
        "fc": weights.projection,
        "norm": Matrix(weights.model.final_norm),
    }
    places = {f"{PREFIX}{name}.weight": place for name, place in outer.items()}
    return places | layer_places(LAYER, spec.layers[0], weights.model.layers[0], stored)


def _around(model: Weights) -> DraftWeights:
    empty, size = model.final_norm.new_empty, len(model.final_norm)
    return DraftWeights(Matrix(empty(size, 2 * size)), model, input_norms=empty(2, size))


def _own_tensors(folder: Path) -> dict[str, StoredTensor]:
    return {name: each for name, each in stored_tensors(folder).items() if name.startswith(PREFIX)}
