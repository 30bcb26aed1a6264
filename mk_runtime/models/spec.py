"""A model's arithmetic as data, read by the forward pass, the schedule builder and the kernel."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Rope:
    inverse_frequencies: tuple[float, ...]
    """One float32 value for each pair of a head's dimensions, with any scaling applied."""
    pairing: Literal["adjacent", "halves"]
    gain: float = 1.0
    """Multiplies the rotated queries and keys. Only YaRN has one."""


@dataclass(frozen=True)
class Attention:
    query_heads: int
    kv_heads: int
    head_size: int
    rope: Rope | None
    window: int | None = None
    """How many keys a token sees, its own included. None sees all."""
    qk_norm_eps: float | None = None
    """Of an RMSNorm over each query and key head before RoPE, if there is one."""
    first_key: int = 0
    """No token sees the positions before this. A draft model has no entry for position 0."""

    @property
    def query_values(self) -> int:
        return self.query_heads * self.head_size

    @property
    def kv_values(self) -> int:
        return 2 * self.kv_heads * self.head_size


@dataclass(frozen=True)
class DenseMlp:
    width: int


@dataclass(frozen=True)
class ExpertMlp:
    """Each token goes to the `top_k` experts with the largest router logits."""

    width: int
    experts: int
    top_k: int
    scoring: Literal["sigmoid", "softmax"]
    renormalise: bool


@dataclass(frozen=True)
class WeightFormat:
    """How a matrix lies in memory. By default in the model's dtype, without scales."""

    name: Literal["plain", "fp8_rows", "fp8_blocks"] = "plain"
    value_bytes: int | None = None
    row_scale_bytes: int = 0
    quantises_inputs: bool = False
    """Whether prefill may round each token's input to this format too."""
    scale_block: int = 0
    """The side of the square blocks that each have a float32 scale, if there are such."""

    def nbytes(self, shape: tuple[int, ...], itemsize: int) -> int:
        *rows, depth = shape
        row_bytes = depth * (self.value_bytes or itemsize) + self.row_scale_bytes
        blocks = math.prod(shape) // self.scale_block**2 if self.scale_block else 0
        return math.prod(rows) * row_bytes + 4 * blocks


PLAIN = WeightFormat()


@dataclass(frozen=True)
class LayerSpec:
    mixer: Attention
    """The part of the layer that mixes information between tokens."""
    mlp: DenseMlp | ExpertMlp
    formats: Mapping[str, WeightFormat] = field(default_factory=dict, hash=False)
    """Of the matrices that are quantised, by their names in `LayerWeights`."""

    def format(self, matrix: str) -> WeightFormat:
        return self.formats.get(matrix, PLAIN)


@dataclass(frozen=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    block: Literal["parallel", "sequential"]
    """Parallel: one RMSNorm feeds the mixer and the MLP. Sequential: each has its own."""
    norm_eps: float
    tied_head: bool
    logit_scale: float
    max_positions: int
    quantization: Literal["stored", "on load"] | None = None
    has_kv_scales: bool = False

    @property
    def window(self) -> int | None:
        """The one window that all sliding layers have."""
        return next((layer.mixer.window for layer in self.layers if layer.mixer.window), None)

    def matrices(self, layer: LayerSpec) -> dict[str, tuple[int, ...]]:
        """The shapes of a layer's projections, by their names in `LayerWeights`."""
        hidden = self.hidden_size
        experts = (layer.mlp.experts,) if isinstance(layer.mlp, ExpertMlp) else ()
        return {
            "qkv": (layer.mixer.query_values + layer.mixer.kv_values, hidden),
            "attention_out": (hidden, layer.mixer.query_values),
            "gate_up": (*experts, 2 * layer.mlp.width, hidden),
            "down": (*experts, hidden, layer.mlp.width),
        }

    def parts(self, layer: LayerSpec, matrix: str) -> tuple[int, ...]:
        """The heights of the checkpoint's matrices that are stacked in one of ours."""
        height = self.matrices(layer)[matrix][-2]
        if matrix == "qkv":
            return layer.mixer.query_values, *[layer.mixer.kv_values // 2] * 2
        return (height // 2,) * 2 if matrix == "gate_up" else (height,)
