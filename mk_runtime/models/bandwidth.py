"""The bytes that a decode step must read, and the rate that memory bandwidth allows."""

from collections.abc import Sequence

from mk_runtime.models.spec import DeltaNet, ExpertMlp, ModelSpec

BANDWIDTH = 3.35e12
"""Bytes a second, from the H100 SXM's data sheet."""
_VALUE_BYTES = 2
_STATE_BYTES = 2 * 4  # A step reads a float32 state, and writes it.


def uniform_distinct_experts(spec: ModelSpec, batch: int) -> float:
    """How many experts of a layer a batch uses when every row picks its own at random."""
    for layer in spec.layers:
        if isinstance(mlp := layer.mlp, ExpertMlp):
            return mlp.experts * (1 - (1 - mlp.top_k / mlp.experts) ** batch)
    return 0.0


def step_bytes(
    spec: ModelSpec, contexts: Sequence[int], distinct_experts: float, kv_bytes: int = 2
) -> float:
    """`kv_bytes` is the size of one cached value."""
    row_bytes = _VALUE_BYTES * spec.hidden_size
    total: float = spec.vocab_size * row_bytes
    for layer in spec.layers:
        for name, shape in spec.matrices(layer).items():
            read = distinct_experts if len(shape) == 3 else 1
            total += read * layer.format(name).nbytes(shape[-2:], _VALUE_BYTES)
        if isinstance(layer.mlp, ExpertMlp):
            total += layer.mlp.experts * row_bytes
        if isinstance(layer.mixer, DeltaNet):
            total += len(contexts) * layer.mixer.state_values * _STATE_BYTES
            continue
        visible = sum(min(context, layer.mixer.window or context) for context in contexts)
        total += visible * layer.mixer.kv_values * kv_bytes
    return total
