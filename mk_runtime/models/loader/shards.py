"""Finds and checks a checkpoint's safetensors files from their headers, without torch."""

import json
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from mk_runtime.errors import StartupError
from mk_runtime.models.fields import read_json

INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_HEADER_LENGTH_BYTES = 8


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def error(self, problem: str) -> StartupError:
        return StartupError(f"The tensor {self.name} in {self.path} {problem}.")


def shard_names(folder: Path) -> list[str]:
    index = folder / INDEX
    # As in transformers, a single file wins over an index left by an earlier save.
    if (folder / _SINGLE).exists() or not index.exists():
        return [_SINGLE]
    shard_of = read_json(index).get("weight_map")
    if not isinstance(shard_of, dict) or not shard_of:
        raise StartupError(f"{index} has no weight_map.")
    for name in shard_of.values():
        if not isinstance(name, str) or Path(name).name != name or not name.isprintable():
            raise StartupError(f"{index} lists the shard {name!r}, which is not a file name.")
    return sorted(set(shard_of.values()))


def tensor_names(folder: Path) -> list[str]:
    """From the index while the shards are yet to be downloaded. Empty if there is no telling."""
    try:
        if shard_names(folder) == [_SINGLE]:
            return list(stored_tensors(folder))
        return list(read_json(folder / INDEX)["weight_map"])
    except StartupError:  # Loading names the fault, and random weights need no checkpoint.
        return []


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Every tensor, in the order of the files. Raises if a shard is missing or damaged."""
    names = shard_names(folder)
    if names == [_SINGLE] and not (folder / _SINGLE).exists():
        raise StartupError(
            f"{folder} has neither {_SINGLE} nor {INDEX}, and weights load from safetensors only."
        )
    stored: dict[str, StoredTensor] = {}
    for name in names:
        for tensor in _read_header(folder / name):
            if tensor.name in stored:
                raise tensor.error(f"is also in {stored[tensor.name].path.name}")
            stored[tensor.name] = tensor
    return stored


def _read_header(path: Path) -> list[StoredTensor]:
    try:
        with path.open("rb") as file:
            if file.peek().startswith(b"version https://git-lfs"):
                raise StartupError(f"The shard {path} is a Git LFS pointer: run `git lfs pull`.")
            # The library validates the header against the file, but does not give its offsets.
            with safe_open(path, framework="numpy"):
                length = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
                header, data_start = json.loads(file.read(length)), file.tell()
    except FileNotFoundError as error:
        raise StartupError(f"The shard {path} is missing.") from error
    except OSError as error:
        raise StartupError(f"Cannot read the shard {path}: {error.strerror or error}.") from error
    except SafetensorError as error:
        raise StartupError(f"The shard {path} is damaged ({error}).") from error
    header.pop("__metadata__", None)
    tensors = (
        StoredTensor(name, path, data_start + at["data_offsets"][0], at["dtype"], shape)
        for name, at in header.items()
        for shape in [tuple(at["shape"] or [1])]  # A single scale may be saved as a scalar.
    )
    return sorted(tensors, key=lambda tensor: tensor.offset)
