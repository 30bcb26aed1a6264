"""A bound on the memory that the forward pass needs beside the weights and the KV pools."""

import math

import torch

from mk_runtime.forward.backends import attention_scratch_bytes
from mk_runtime.models.spec import DenseMlp, ExpertMlp, ModelSpec
from mk_runtime.sampling.logprobs import LOGIT_ROWS
from mk_runtime.sampling.sampler import ROWS_AT_ONCE

_SAMPLER_BYTES_A_LOGIT = 64
# cuBLAS and CUTLASS keep workspaces of their own.
_CUDA_LIBRARY_BYTES = 128 << 20


def activation_bytes(spec: ModelSpec, dtype: torch.dtype, device: torch.device, tokens: int) -> int:
    """Enough to run, score and sample a batch of `tokens` tokens, whatever their context."""
    return (
        tokens * _bytes_a_token(spec, dtype)
        + attention_scratch_bytes(spec, dtype, device)
        + _logit_bytes(spec)
        + _widened_bytes(spec, dtype)
        + (_CUDA_LIBRARY_BYTES if device.type == "cuda" else 0)
    )


def _bytes_a_token(spec: ModelSpec, dtype: torch.dtype) -> int:
    """The residual and its norms live throughout. Attention and the MLP take turns."""
    throughout = 4 * (4 * spec.hidden_size + 3 * spec.head_size)
    qkv = (spec.query_heads + 2 * spec.kv_heads) * spec.head_size
    attention = qkv * (dtype.itemsize + 3 * 4)  # The plain RoPE works in float32.

    def mlp_bytes(mlp: DenseMlp | ExpertMlp) -> int:
        if isinstance(mlp, DenseMlp):
            return 4 * mlp.width * dtype.itemsize
        one_choice = (spec.hidden_size + 4 * mlp.width) * dtype.itemsize + 32
        return mlp.top_k * one_choice + 8 * mlp.experts + 4 * spec.hidden_size

    return throughout + max(attention, *(mlp_bytes(layer.mlp) for layer in spec.layers))


def _widened_bytes(spec: ModelSpec, dtype: torch.dtype) -> int:
    """Outside the experts' kernel, an FP8 matrix is converted for each product."""
    shapes = (spec.matrices(layer)[name] for layer in spec.layers for name in layer.fp8)
    return max((math.prod(shape[-2:]) for shape in shapes), default=0) * dtype.itemsize


def _logit_bytes(spec: ModelSpec) -> int:
    scoring = 2 * 4 * LOGIT_ROWS
    sampling = 4 * LOGIT_ROWS + _SAMPLER_BYTES_A_LOGIT * ROWS_AT_ONCE
    return spec.vocab_size * max(scoring, sampling)
