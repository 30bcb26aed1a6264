"""Streams a checkpoint into the weights' final place, through one small buffer."""

import math
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from mk_runtime.errors import StartupError
from mk_runtime.models.loader.memory import allocate_weights
from mk_runtime.models.loader.shards import StoredTensor, stored_tensors
from mk_runtime.models.loader.tensor_names import HEAD, OTHER_MODELS, named_places
from mk_runtime.models.quantization.fp8_rows import FP8, LEAST_SCALE
from mk_runtime.models.spec import ModelSpec
from mk_runtime.models.weights import Matrix, Weights

_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_FP8 = {"F8_E4M3": FP8}
_FP8_NAN = 0x7F
_BUFFER_BYTES = 1 << 24


def load_weights(
    folder: Path, spec: ModelSpec, dtype: torch.dtype, device: torch.device | str
) -> Weights:
    """Names and shapes are all checked before the first weight is read."""
    folder, device = Path(folder), torch.device(device)
    stored = {
        name: tensor
        for name, tensor in stored_tensors(folder).items()
        if not name.endswith("rotary_emb.inv_freq")  # Old exports keep what the config implies.
        and not name.startswith(OTHER_MODELS)
    }
    weights = allocate_weights(spec, dtype, device)
    places = match_tensors(folder, spec, stored, named_places(spec, weights, stored), weights)
    read_tensors(stored, places, weights, "Loading weights")
    return weights


def match_tensors(
    folder: Path,
    spec: ModelSpec,
    stored: dict[str, StoredTensor],
    places: dict[str, Matrix],
    weights: Weights,
) -> dict[str, Matrix]:
    """Checks names, shapes and types, and returns the place of each tensor, scales included."""
    if is_quantised := spec.quantization == "stored":  # Values and scales load as they are.
        parts = ((name, part) for name, place in places.items() for part in place.tensors.items())
        places = {name + suffix: Matrix(tensor) for name, (suffix, tensor) in parts}
    for tensor in stored.values():
        _check_layout(tensor, places, weights)
        is_fp8 = is_quantised and tensor.name in places and places[tensor.name].values.dtype == FP8
        if tensor.dtype not in (allowed := _FP8 if is_fp8 else _FLOATS):
            raise tensor.error(f"is {tensor.dtype}, but it must be {' or '.join(allowed)}")
    if missing := [name for name in places if name not in stored]:
        others = f" and {len(missing) - 1} more" if missing[1:] else ""
        raise StartupError(f"The checkpoint in {folder} lacks the tensor {missing[0]}{others}.")
    return places


def read_tensors(
    stored: dict[str, StoredTensor], places: dict[str, Matrix], weights: Weights, title: str
) -> None:
    """Fills the places that `match_tensors` returned, and checks the values."""
    buffer = torch.empty(_BUFFER_BYTES, dtype=torch.uint8, pin_memory=weights.final_norm.is_cuda)
    spare = [tensor for tensor in stored.values() if tensor.name not in places]
    for bias in (tensor for tensor in spare if tensor.name != HEAD):
        if any(piece.any() for _, piece in _read(bias, buffer)):
            raise bias.error("is not all zero, and biases are not supported")
    total = sum(place.values.nbytes for place in places.values())
    with tqdm(desc=title, total=total, unit="B", unit_scale=True) as progress:
        for tensor in (tensor for tensor in stored.values() if tensor.name in places):
            _fill(places[tensor.name].rows(), tensor, buffer)
            progress.update(places[tensor.name].values.nbytes)
    for name in (name for name in places if name.endswith((".k_scale", ".v_scale"))):
        if not places[name].values >= LEAST_SCALE:
            raise stored[name].error("is not positive")
    for layer in weights.layers:
        for matrix in layer.matrices:
            matrix.finish_loading()
    if HEAD in stored and HEAD not in places:
        _check_tied(stored[HEAD], weights.embedding, buffer)


def _check_layout(tensor: StoredTensor, places: dict[str, Matrix], weights: Weights) -> None:
    biased = tensor.name.removesuffix(".bias") + ".weight"
    if tensor.name in places or tensor.name == HEAD:
        shape = places.get(tensor.name, weights.head).shape
    elif tensor.name.endswith(".bias") and (biased in places or biased == HEAD):
        shape = places.get(biased, weights.head).shape[:1]
    else:
        raise tensor.error("is not part of the model that config.json describes")
    if tensor.shape != shape:
        raise tensor.error(f"has the shape {[*tensor.shape]}, but config.json implies {[*shape]}")


def _fill(rows: Matrix, tensor: StoredTensor, buffer: Tensor) -> None:
    for span, piece in _read(tensor, buffer):
        filled = rows[span]
        filled.store(piece)
        if not all(map(_is_finite, filled.tensors.values())):
            dtype = str(filled.values.dtype).removeprefix("torch.")
            raise tensor.error(f"holds a value that is not finite in {dtype}")


def _is_finite(values: Tensor) -> bool:
    if values.dtype == FP8:
        return bool((values.view(torch.uint8) & _FP8_NAN).max() != _FP8_NAN)
    return all(map(math.isfinite, values.aminmax()))


def _check_tied(head: StoredTensor, embedding: Tensor, buffer: Tensor) -> None:
    for span, piece in _read(head, buffer):
        if not embedding[span].equal(piece.to(embedding)):
            raise head.error("differs from the embedding, though tie_word_embeddings is true")


def _read(tensor: StoredTensor, buffer: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """The tensor's rows in pieces, each of which lasts until the next is read."""
    dtype = (_FLOATS | _FP8)[tensor.dtype]
    count, width = math.prod(tensor.shape[:-1]), tensor.shape[-1]
    row_fits = len(buffer) >= width * dtype.itemsize
    values = buffer.view(dtype) if row_fits else torch.empty(width, dtype=dtype)
    room = values[: len(values) // width * width].view(-1, width)
    try:
        with tensor.path.open("rb") as file:
            file.seek(tensor.offset)
            for start in range(0, count, len(room)):
                piece = room[: count - start]
                if file.readinto(piece.view(torch.uint8).numpy().data) != piece.nbytes:
                    raise tensor.error("is cut short")
                yield slice(start, start + len(piece)), piece
    except OSError as error:
        raise tensor.error(f"cannot be read: {error.strerror}") from error
