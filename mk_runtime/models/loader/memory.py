"""How much memory a model's weights take, how much there is, and their allocation."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from mk_runtime.errors import StartupError
from mk_runtime.models.quantization.fp8_blocks import Fp8Blocks
from mk_runtime.models.quantization.fp8_rows import Fp8Rows
from mk_runtime.models.spec import Attention, DeltaNet, ExpertMlp, LayerSpec, ModelSpec
from mk_runtime.models.weights import DeltaNetWeights, LayerWeights, Matrix, Weights

MATRICES: dict[str, type[Matrix]] = {"plain": Matrix, "fp8_rows": Fp8Rows, "fp8_blocks": Fp8Blocks}
_CGROUP = Path("/sys/fs/cgroup")


def weight_bytes(spec: ModelSpec, dtype: torch.dtype) -> int:
    tables = (1 if spec.tied_head else 2) * spec.vocab_size * spec.hidden_size
    total = (tables + spec.hidden_size) * dtype.itemsize
    for layer in spec.layers:
        total += sum(map(math.prod, _plain_shapes(spec, layer).values())) * dtype.itemsize
        for name, shape in spec.matrices(layer).items():
            total += layer.format(name).nbytes(shape, dtype.itemsize)
        if isinstance(layer.mixer, DeltaNet):
            on_paper = _empty_delta_net(spec, layer.mixer, dtype, torch.device("meta"))
            total += sum(tensor.nbytes for tensor in vars(on_paper).values())
    return total


def free_bytes(device: torch.device) -> int:
    """What this process could still allocate on `device`."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return min([psutil.virtual_memory().available, *_container_room()])


def allocate_weights(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> Weights:
    """Uninitialised weights in their final place."""
    needed, free = weight_bytes(spec, dtype), free_bytes(device)
    shortage = StartupError(
        f"Too little memory: the weights take {needed / 2**30:.2f} GiB in "
        f"{str(dtype).removeprefix('torch.')}, and {device} has {free / 2**30:.2f} GiB free."
    )
    if needed > free:
        raise shortage
    try:
        return _empty(spec, dtype, device)
    except RuntimeError as error:  # The host allocator has no error type of its own.
        if "memory" not in str(error):
            raise
        raise shortage from error


def _empty(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> Weights:
    def empty(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    def layer_weights(layer: LayerSpec) -> LayerWeights:
        parts: dict[str, Any] = {n: empty(*size) for n, size in _plain_shapes(spec, layer).items()}
        for name, shape in spec.matrices(layer).items():
            format = layer.format(name)
            parts[name] = MATRICES[format.name].empty(shape, format, dtype=dtype, device=device)
        if spec.has_kv_scales and isinstance(layer.mixer, Attention):
            parts["kv_scales"] = torch.ones(2, device=device)
        if isinstance(layer.mixer, DeltaNet):
            parts["delta_net"] = _empty_delta_net(spec, layer.mixer, dtype, device)
        return LayerWeights(**parts)

    embedding = empty(spec.vocab_size, spec.hidden_size)
    head = embedding if spec.tied_head else empty(*embedding.shape)
    return Weights(embedding, tuple(map(layer_weights, spec.layers)), empty(spec.hidden_size), head)


def _empty_delta_net(
    spec: ModelSpec, mixer: DeltaNet, dtype: torch.dtype, device: torch.device
) -> DeltaNetWeights:
    def empty(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    return DeltaNetWeights(
        convolution=empty(mixer.channels, 1, mixer.conv_width),
        step_and_beta=empty(2 * mixer.value_heads, spec.hidden_size),
        step_bias=empty(mixer.value_heads, dtype=torch.float32),
        log_rate=empty(mixer.value_heads, dtype=torch.float32),
        head_norm=empty(mixer.value_size),
    )


def _plain_shapes(spec: ModelSpec, layer: LayerSpec) -> dict[str, tuple[int, ...]]:
    """The tensors that are never quantised."""
    shapes: dict[str, tuple[int, ...]] = {"norm": (spec.hidden_size,)}
    if isinstance(layer.mixer, Attention) and layer.mixer.qk_norm_eps:
        shapes["qk_norm"] = (2, layer.mixer.head_size)
    if spec.block == "sequential":
        shapes["mlp_norm"] = (spec.hidden_size,)
    if isinstance(layer.mlp, ExpertMlp):
        shapes["router"] = (layer.mlp.experts, spec.hidden_size)
        if layer.mlp.shared_width:
            shapes["shared_gate"] = (1, spec.hidden_size)
    return shapes


def _container_room() -> Iterator[int]:
    """The room under a cgroup's limit (version 2, then 1). File cache gives way, so it is free."""
    for folder, limit, used in (
        (_CGROUP, "memory.max", "anon"),
        (_CGROUP / "memory", "memory.limit_in_bytes", "total_rss"),
    ):
        try:
            usage = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            yield max(int((folder / limit).read_text()) - int(usage[used]), 0)
        except (OSError, ValueError, KeyError):  # No such cgroup, or its limit is "max".
            continue
