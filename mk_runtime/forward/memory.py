"""A bound on the memory that the forward pass needs beside the weights and the KV pools."""

import math

import torch

from mk_runtime.cache.groups import cache_groups
from mk_runtime.cache.states import Updates
from mk_runtime.forward.backends import attention_scratch_bytes
from mk_runtime.models.spec import ExpertMlp, LayerSpec, ModelSpec
from mk_runtime.sampling.logprobs import LOGIT_ROWS
from mk_runtime.sampling.sampler import ROWS_AT_ONCE
from mk_runtime.sizes import MAX_COLUMNS

_SAMPLER_BYTES_A_LOGIT = 64
# cuBLAS and CUTLASS keep workspaces of their own.
_CUDA_LIBRARY_BYTES = 128 << 20


def activation_bytes(
    spec: ModelSpec,
    dtype: torch.dtype,
    device: torch.device,
    tokens: int,
    kv_dtype: torch.dtype | None = None,
) -> int:
    """Enough to run, score and sample a batch of `tokens` tokens, whatever their context."""
    return (
        tokens * max(_bytes_a_token(spec, layer, dtype.itemsize) for layer in spec.layers)
        + attention_scratch_bytes(cache_groups(spec, kv_dtype or dtype), dtype, device)
        + _state_bytes(spec)
        + _logit_bytes(spec)
        + _widened_bytes(spec, dtype)
        + (_CUDA_LIBRARY_BYTES if device.type == "cuda" else 0)
    )


def _bytes_a_token(spec: ModelSpec, layer: LayerSpec, itemsize: int) -> int:
    """The residual and its norms live throughout. The mixer and the MLP use the rest in turn."""
    mixer, mlp = layer.mixer, layer.mlp
    throughout = 4 * (4 * spec.hidden_size + 3 * spec.attention.head_size)
    mixing = sum(mixer.projections) * (itemsize + 3 * 4)  # RoPE and convolutions are in float32.
    inner = 4 * mlp.width * itemsize
    if isinstance(mlp, ExpertMlp):
        one_choice = spec.hidden_size * itemsize + inner + 32
        inner = mlp.top_k * one_choice + 8 * mlp.experts + 4 * spec.hidden_size
        inner += 4 * mlp.shared_width * itemsize
    return throughout + max(mixing, inner)


def _state_bytes(spec: ModelSpec) -> int:
    """For a full batch: copies of a layer's states, and two passes' tails and pending updates."""
    if (mixer := spec.delta_net) is None:
        return 0
    layers = sum(layer.mixer == mixer for layer in spec.layers)
    tail, updates = (
        (mixer.conv_width - 1) * mixer.channels,
        sum(map(math.prod, Updates.shapes(mixer))),
    )
    return 4 * MAX_COLUMNS * (mixer.state_values + 2 * layers * (tail + updates))


def _widened_bytes(spec: ModelSpec, dtype: torch.dtype) -> int:
    """Outside the experts' kernel, a quantised matrix is converted for each product."""
    shapes = (spec.matrices(layer)[name] for layer in spec.layers for name in layer.formats)
    return max((math.prod(shape[-2:]) for shape in shapes), default=0) * dtype.itemsize


def _logit_bytes(spec: ModelSpec) -> int:
    scoring = 2 * 4 * LOGIT_ROWS
    sampling = 4 * LOGIT_ROWS + _SAMPLER_BYTES_A_LOGIT * ROWS_AT_ONCE
    return spec.vocab_size * max(scoring, sampling)
