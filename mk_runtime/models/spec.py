"""A model's arithmetic as data, read by the forward pass, the schedule builder and the kernel."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal


@dataclass(frozen=True)
class Rope:
    inverse_frequencies: tuple[float, ...]
    """One float32 value for each pair that turns, with any scaling applied.

    If there are too few for a whole head, only its first dimensions turn.
    """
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
    gated: bool = False
    """Each query is followed by a gate, whose sigmoid multiplies that head's output."""

    @property
    def query_values(self) -> int:
        return self.query_heads * self.head_size

    @property
    def kv_values(self) -> int:
        return 2 * self.kv_heads * self.head_size

    @property
    def output_values(self) -> int:
        return self.query_values

    @property
    def projections(self) -> tuple[int, ...]:
        """The sizes of the queries with their gates, of the keys and of the values."""
        return self.query_values * (1 + self.gated), self.kv_values // 2, self.kv_values // 2


@dataclass(frozen=True)
class DeltaNet:
    """Gated DeltaNet. In place of KV, each value head has a matrix that maps keys to values."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_width: int
    """Queries, keys and values first pass through a causal convolution over this many tokens."""

    rope: ClassVar[None] = None
    window: ClassVar[None] = None

    @property
    def key_values(self) -> int:
        return self.key_heads * self.key_size

    @property
    def output_values(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        return 2 * self.key_values + self.output_values

    @property
    def projections(self) -> tuple[int, ...]:
        """The sizes of the convolution's input and of the output's gates."""
        return self.channels, self.output_values

    @property
    def state_values(self) -> int:
        """Of a sequence: the matrices, and the convolution's last inputs."""
        return self.output_values * self.key_size + (self.conv_width - 1) * self.channels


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
    shared_width: int = 0
    """Of one more expert, which takes every token, and is weighted by a sigmoid gate of its own."""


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
    mixer: Attention | DeltaNet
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
    centred_norms: bool = False
    """RMSNorms multiply by 1 + their weight, except the one within a DeltaNet."""
    has_biases: bool = False
    """Only a draft model may."""

    @property
    def window(self) -> int | None:
        """The one window that all sliding layers have."""
        return next((layer.mixer.window for layer in self.layers if layer.mixer.window), None)

    @property
    def attention(self) -> Attention:
        """Of the first layer that has some. The others differ at most in window and RoPE."""
        return next(layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention))

    @property
    def delta_net(self) -> DeltaNet | None:
        """The one shape that all recurrent layers have."""
        return next((each.mixer for each in self.layers if isinstance(each.mixer, DeltaNet)), None)

    def matrices(self, layer: LayerSpec) -> dict[str, tuple[int, ...]]:
        """The shapes of a layer's projections, by their names in `LayerWeights`."""
        hidden, mlp = self.hidden_size, layer.mlp
        experts = (mlp.experts,) if isinstance(mlp, ExpertMlp) else ()
        shapes = {
            "qkv": (sum(layer.mixer.projections), hidden),
            "attention_out": (hidden, layer.mixer.output_values),
            "gate_up": (*experts, 2 * mlp.width, hidden),
            "down": (*experts, hidden, mlp.width),
        }
        if isinstance(mlp, ExpertMlp) and (shared := mlp.shared_width):
            shapes |= {"shared_gate_up": (2 * shared, hidden), "shared_down": (hidden, shared)}
        return shapes

    def parts(self, layer: LayerSpec, matrix: str) -> tuple[int, ...]:
        """The heights of the checkpoint's matrices that are stacked in one of ours."""
        if matrix == "qkv":
            return layer.mixer.projections
        height = self.matrices(layer)[matrix][-2]
        return (height // 2,) * 2 if matrix.endswith("gate_up") else (height,)
