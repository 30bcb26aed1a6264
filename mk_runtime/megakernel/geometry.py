"""The sizes that follow from a model and a card, shared by schedules, buffers and the kernel."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from mk_runtime.models.quantization.compressed_tensors import FP8_ROWS
from mk_runtime.models.quantization.qwen_fp8 import BLOCK, FP8_BLOCKS
from mk_runtime.models.spec import (
    PLAIN,
    Attention,
    DeltaNet,
    ExpertMlp,
    ModelSpec,
    Rope,
    WeightFormat,
)
from mk_runtime.sizes import MAX_COLUMNS, ceil_div

TILE_ROWS = 8
MAX_TILES = 8
"""The most tiles of a job, whose sums a consumer keeps in registers."""
MAX_NARROW_TILES = 12
"""The same with experts and up to 4 columns, where it saves a job between two hand-offs."""
LINE_BYTES = 128
"""Weights and KV are copied in whole lines."""
MAX_CHUNK = 1024
"""The most values of each of a tile's rows that fit a ring slot."""
SLICE_VALUES = 16
MAX_SPLITS = 66
"""The most attention partials of one column that a warp merges in one round trip."""
STATE_SIZE = 128
"""Of a recurrent head's keys and values."""
CONV_WIDTH = 4


class RowFormat(NamedTuple):
    """Matrices with the same row length and value size share a tensor map."""

    depth: int
    value_bytes: int

    @property
    def line_values(self) -> int:
        return LINE_BYTES // self.value_bytes

    @property
    def chunk(self) -> int:
        """How many of a row's values go into one slot: whole lines that divide it evenly."""
        return next(n for n in range(MAX_CHUNK, 0, -self.line_values) if self.depth % n == 0)


def draft_head_format(spec: ModelSpec) -> WeightFormat:
    """FP8 where the sizes allow. A build has one kind of scales, so it takes its layers' kind."""
    formats = [each for layer in spec.layers for each in layer.formats.values()]
    # Beside 256 experts, the widest build has too few registers for row scales.
    has_experts = any(isinstance(layer.mlp, ExpertMlp) for layer in spec.layers)
    if formats[0].scale_block if formats else has_experts:
        return PLAIN if spec.vocab_size % BLOCK or spec.hidden_size % BLOCK else FP8_BLOCKS
    return PLAIN if spec.hidden_size % LINE_BYTES else FP8_ROWS


@dataclass(frozen=True)
class Geometry:
    spec: ModelSpec
    sms: int
    shared_bytes: int = 227 * 1024
    positions: int = 1
    """The most tokens that one sequence has in a step: its own, and a draft."""
    fp8_kv: bool = False
    is_drafter: bool = False

    @property
    def head_format(self) -> WeightFormat:
        return draft_head_format(self.spec) if self.is_drafter else PLAIN

    @cached_property
    def scale_blocks(self) -> set[int]:
        """The `scale_block` of each FP8 matrix, which is 0 with a scale for each row."""
        formats = (each for layer in self.spec.layers for each in layer.formats.values())
        return {each.scale_block for each in (*formats, self.head_format) if each != PLAIN}

    @property
    def attention(self) -> Attention:
        """The kernel is built for one shape of heads. Only the window and RoPE vary by layer."""
        return self.spec.attention

    @cached_property
    def delta_net(self) -> DeltaNet:
        """A model without recurrent layers gets the least shape, so that their code compiles."""
        return self.spec.delta_net or DeltaNet(1, 1, STATE_SIZE, STATE_SIZE, CONV_WIDTH)

    @cached_property
    def rope(self) -> Rope:
        ropes = (layer.mixer.rope for layer in self.spec.layers)
        return next(filter(None, ropes), Rope((0.0,) * self.attention.head_size, "halves"))

    @cached_property
    def experts(self) -> ExpertMlp | None:
        mlps = (layer.mlp for layer in self.spec.layers)
        return next((mlp for mlp in mlps if isinstance(mlp, ExpertMlp)), None)

    @property
    def expert_count(self) -> int:
        return self.experts.experts if self.experts else 1

    @property
    def has_shared_expert(self) -> bool:
        return bool(self.experts and self.experts.shared_width)

    @property
    def router_rows(self) -> int:
        """The gate of a shared expert is summed as one more of the router's logits."""
        return self.expert_count + self.has_shared_expert

    @property
    def router_sums(self) -> int:
        """Room for one column's logits in all layers. A line has four each of four layers."""
        return 16 * ceil_div(len(self.spec.layers), 4) * ceil_div(self.router_rows, 4)

    @property
    def top_k(self) -> int:
        return self.experts.top_k if self.experts else 1

    @property
    def hidden_tiles(self) -> int:
        return self.spec.hidden_size // TILE_ROWS

    @property
    def owned_tiles(self) -> int:
        """The tiles of the residual that one SM keeps."""
        return ceil_div(self.hidden_tiles, self.sms)

    @property
    def owners(self) -> int:
        return ceil_div(self.hidden_tiles, self.owned_tiles)

    @property
    def squares_stride(self) -> int:
        """Room for each owner's sum of squares, in whole loads of a warp."""
        return ceil_div(self.owners, 128) * 128

    @property
    def splits(self) -> int:
        return min(MAX_SPLITS, max(1, self.sms // self.attention.kv_heads))

    @property
    def partials_per_position(self) -> int:
        return self.splits + MAX_COLUMNS

    @cached_property
    def row_formats(self) -> list[RowFormat]:
        in_layers = (
            RowFormat(shape[-1], layer.format(name).value_bytes or 2)
            for layer in self.spec.layers
            for name, shape in self.spec.matrices(layer).items()
        )
        hidden = self.spec.hidden_size
        projection = [RowFormat(2 * hidden, 2)] if self.is_drafter else []
        head = RowFormat(hidden, self.head_format.value_bytes or 2)
        return sorted({head, *projection, *in_layers})

    @property
    def qkv_rows(self) -> int:
        """Room for the projection of any layer."""
        recurrent = self.recurrent_tiles[-1].stop * TILE_ROWS if self.spec.delta_net else 0
        return max(sum(self.attention.projections), recurrent)

    @property
    def recurrent_tiles(self) -> tuple[range, range]:
        """Of a recurrent layer's projection: those of `qkv`, and then those of `step_and_beta`."""
        mixer = self.delta_net
        first = range(sum(mixer.projections) // TILE_ROWS)
        return first, range(first.stop, first.stop + 2 * mixer.value_heads // TILE_ROWS)

    def qkv_tiles(self, kv_head: int) -> range:
        """The projection's output goes by KV head: its queries, its key, its value, any gates."""
        each = sum(self.attention.projections) // self.attention.kv_heads // TILE_ROWS
        return range(kv_head * each, (kv_head + 1) * each)

    @property
    def prefetches(self) -> bool:
        """In a parallel block, the branches already hide each other's hand-offs."""
        return self.spec.block == "sequential"

    @property
    def slices_per_kv_head(self) -> int:
        return self.attention.query_values // self.attention.kv_heads // SLICE_VALUES
