"""The one definition of what Python and the kernel share, and the header made from it."""

import ctypes
import math
import re
from enum import IntEnum
from typing import Any, cast, get_type_hints

from mk_runtime.megakernel.geometry import (
    LINE_BYTES,
    MAX_CHUNK,
    MAX_NARROW_TILES,
    MAX_TILES,
    SLICE_VALUES,
    TILE_ROWS,
    Geometry,
)
from mk_runtime.megakernel.journals import head_bytes
from mk_runtime.megakernel.tasks import NO_COUNTER, PRODUCTS, Op, Task, Wait
from mk_runtime.sizes import MAX_CACHE_GROUPS, MAX_COLUMNS, PAGE_TOKENS

COUNTER_STRIDE = 32
"""In words. Each counter has a cache line to itself."""
FAULTS_PER_SM = 16
RECURRENT = -1
"""The cache group of a layer that has no KV."""
TICK_CYCLES = 2**20
"""The unit in which a wait counts its time."""


class Event(IntEnum):
    """The timeline's cells for one task."""

    PLANNED = 0
    LOADING = 1
    WAITING = 2
    READY = 3
    COMPUTING = 4
    LOADED = 5
    COMPUTED = 6
    SIGNALLED = 7
    RING_FULL = 8
    """The producer's total wait for a free slot so far. The others are instants."""


_STRUCTS = {
    "Fault": "int raised; int task; int counter; int seen; int wanted",
    "Matrix": "const float* scales; int first_line; int depth; int chunk; int map",
    "Pool": "char* base; int rows",
    "Layer": """
        const bf16* norm; const bf16* qk_norm; const bf16* mlp_norm; const bf16* router;
        const bf16* shared_gate; const float* kv_scales;
        Matrix qkv; Matrix attention_out; Matrix gate_up; Matrix down;
        Matrix shared_gate_up; Matrix shared_down;
        int rotary; int window; int group; int key_row; int value_row""",
    "DeltaNetLayer": """
        const bf16* convolution; const bf16* head_norm; const float* step_bias;
        const float* log_rate; float* states; char* journals; Matrix step_and_beta""",
    "Seat": "int slot; int edge_slot; int journal",
    "Step": f"""
        const Task* tasks; int tasks_per_sm; int rows; int columns;
        int bank_words; int router_sums_at; unsigned* bank; unsigned* next_bank;
        const Layer* layers; const bf16* embedding; const bf16* weights_base; Matrix head;
        const float* rope_frequencies; Pool pools[{MAX_CACHE_GROUPS}];
        const int* tokens; const int* positions; const int* page_tables;
        int table_length; float* logits;
        bf16* normed; float* squares; bf16* qkv; float* partials; float* lse;
        bf16* attended; bf16* activations;
        const bool* allowed_experts; int* chosen_experts; int64_t* expert_usage;
        int64_t* timeline; Fault* faults; int timeout_ticks;
        const bf16* inputs; const bf16* const* biases; Matrix projection;
        const DeltaNetLayer* delta_nets; const Seat* seats""",
}


_TYPES: dict[str, Any] = {"int": ctypes.c_int32, "int64_t": ctypes.c_int64}


def _structure(struct: str) -> type[ctypes.Structure]:
    fields = []
    for kind, name, length in re.findall(r"(\S+) (\w+)(?:\[(\d+)\])?(?:;|$)", _STRUCTS[struct]):
        element = ctypes.c_void_p if kind.endswith("*") else _TYPES[kind]
        fields.append((name, element * int(length) if length else element))
    _TYPES[struct] = type(struct, (ctypes.Structure,), {"_fields_": fields})
    return cast(type[ctypes.Structure], _TYPES[struct])


Fault, Matrix, Pool, Layer, DeltaNetLayer, Seat, Step = map(_structure, _STRUCTS)


def task_words(task: Task) -> list[int]:
    """A descriptor's int32 words, in the order of its C++ struct."""
    return [word for field in task for word in (field if isinstance(field, Wait) else (field,))]


def header(geometry: Geometry, columns: int, timeline: bool) -> str:
    lines = ["#pragma once", '#include "kernel/lanes.cuh"', "namespace mk {"]
    for name, value in _constants(geometry, columns, timeline).items():
        kind = type(value).__name__
        lines.append(f"constexpr {kind} k{name} = {str(value).lower()};")
    for name, length in ("Row", "depth"), ("Chunk", "chunk"):
        sizes = (str(getattr(rows, length) // rows.line_values) for rows in geometry.row_formats)
        lines.append(f"constexpr unsigned k{name}LinesOfMap[] = {{{', '.join(sizes)}}};")
    for enum in (Op, Event):
        values = (f"k{item.name.title().replace('_', '')} = {item.value}" for item in enum)
        lines.append(f"enum class {enum.__name__} : int {{ {', '.join(values)} }};")
    for descriptor in (Wait, Task):
        members = (f"{kind.__name__} {name};" for name, kind in get_type_hints(descriptor).items())
        lines.append(f"struct {descriptor.__name__} {{ {' '.join(members)} }};")
    for name, fields in _STRUCTS.items():
        lines.append(f"struct {name} {{ {fields}; }};")
        lines.append(f"static_assert(sizeof({name}) == {ctypes.sizeof(_TYPES[name])});")
    return "\n".join([*lines, "}", ""])


def _constants(geometry: Geometry, columns: int, timeline: bool) -> dict[str, int | float]:
    spec, mixer, experts = geometry.spec, geometry.attention, geometry.experts
    return {
        "Hidden": spec.hidden_size,
        "Vocab": spec.vocab_size,
        "QueryHeads": mixer.query_heads,
        "KvHeads": mixer.kv_heads,
        "HeadSize": mixer.head_size,
        "QkvRows": geometry.qkv_rows,
        "HasDeltaNet": spec.delta_net is not None,
        "KeyHeads": geometry.delta_net.key_heads,
        "ValueHeads": geometry.delta_net.value_heads,
        "StepRow": sum(geometry.delta_net.projections),
        "JournalPositions": geometry.positions,
        "JournalBytes": head_bytes(geometry.delta_net, geometry.positions),
        "Recurrent": RECURRENT,
        "CacheGroups": MAX_CACHE_GROUPS,
        "Experts": geometry.expert_count,
        "TopK": geometry.top_k,
        "HasSharedExpert": geometry.has_shared_expert,
        "HasNarrowExperts": experts is not None and 2 * experts.width <= MAX_CHUNK,
        "RouterRows": geometry.router_rows,
        "Softmax": experts is not None and experts.scoring == "softmax",
        "Renormalise": experts is not None and experts.renormalise,
        "ParallelBlocks": spec.block == "parallel",
        "CentredNorms": spec.centred_norms,
        "Gated": mixer.gated,
        "QkNorm": mixer.qk_norm_eps is not None,
        "AdjacentPairs": geometry.rope.pairing == "adjacent",
        "TurnedPairs": min(len(geometry.rope.inverse_frequencies), mixer.head_size // 2),
        "RopeGain": float(geometry.rope.gain),
        "Drafter": geometry.is_drafter,
        "Biases": spec.has_biases,
        "FirstKey": mixer.first_key,
        "Products": len(PRODUCTS),
        "HasFp8": bool(geometry.scale_blocks),
        "BlockScales": any(geometry.scale_blocks),
        "Fp8Kv": geometry.fp8_kv,
        "NormEps": float(spec.norm_eps),
        "LogitScale": float(spec.logit_scale),
        "ScoreScale": math.log2(math.e) / math.sqrt(mixer.head_size),
        "Columns": columns,
        "Prefetches": geometry.prefetches,
        "MaxPositions": min(geometry.positions, columns),
        "MaxColumns": MAX_COLUMNS,
        "MaxUsedExperts": min(geometry.expert_count, columns * geometry.top_k),
        "SharedBytes": geometry.shared_bytes,
        "SquaresStride": geometry.squares_stride,
        "OwnedRows": geometry.owned_tiles * TILE_ROWS,
        "MaxSplits": geometry.splits,
        "TileRows": TILE_ROWS,
        "LineValues": LINE_BYTES // 2,
        "MaxChunk": MAX_CHUNK,
        "WeightMaps": len(geometry.row_formats),
        "MaxTiles": MAX_NARROW_TILES if geometry.experts and columns <= 4 else MAX_TILES,
        "SliceValues": SLICE_VALUES,
        "PageTokens": PAGE_TOKENS,
        "NoCounter": NO_COUNTER,
        "CounterStride": COUNTER_STRIDE,
        "TickCycles": TICK_CYCLES,
        "FaultsPerSm": FAULTS_PER_SM,
        "Events": len(Event),
        "Timeline": timeline,
    }
