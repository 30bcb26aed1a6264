"""Rotary frequencies from a config, rounded to float32 where transformers rounds them."""

import math
import struct
from typing import Literal

from mk_runtime.models.fields import Fields
from mk_runtime.models.spec import Rope

_MOST_STRETCH = 1024


def read_rope(
    config: Fields, head_size: int, pairing: Literal["adjacent", "halves"], default_positions: int
) -> tuple[Rope, int]:
    """Also returns the model's number of positions, which YaRN may raise."""
    # transformers 4 writes rope_theta and rope_scaling. Version 5 puts both in rope_parameters.
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    rope.forbid("full_attention", "sliding_attention")
    for fields in (config, rope):
        fields.require(partial_rotary_factor=1.0)
    theta = rope.number("rope_theta", config.number("rope_theta", 10_000.0))
    if theta <= 1:
        raise (rope if rope.get("rope_theta") else config).error("rope_theta", "it must be above 1")
    powers = (theta ** _float32(dim / head_size) for dim in range(0, head_size, 2))
    frequencies = [_float32(1 / _float32(power)) for power in powers]
    positions = config.integer("max_position_embeddings", default_positions)

    kind_field = "type" if rope.get("rope_type") is None else "rope_type"
    kind = rope.choice(kind_field, ["default", "llama3", "yarn"], "default")
    if kind == "default":
        return Rope(tuple(frequencies), pairing), positions
    trained_field = "original_max_position_embeddings"
    trained = config.integer(trained_field, rope.integer(trained_field, positions))
    factor = rope.number("factor")
    if not 1 <= factor <= _MOST_STRETCH:
        raise rope.error("factor", f"it must be from 1 to {_MOST_STRETCH}")
    if kind == "llama3":
        kept = _kept_by_llama3(rope, frequencies, trained)
        return Rope(_stretch(frequencies, kept, factor), pairing), positions
    kept = _kept_by_yarn(rope, head_size, theta, trained)
    gain = rope.number("attention_factor", 1 + 0.1 * math.log(factor))
    stretched = Rope(_stretch(frequencies, kept, factor), pairing, gain)
    return stretched, max(positions, int(trained * factor))


def _stretch(frequencies: list[float], kept: list[float], factor: float) -> tuple[float, ...]:
    """A pair is slowed by `factor` where `kept` is 0 or less, and not at all from 1 on."""
    shares = (min(max(share, 0), 1) for share in kept)
    return tuple(
        _float32(frequency * (share + (1 - share) / factor))
        for frequency, share in zip(frequencies, shares, strict=True)
    )


def _kept_by_llama3(rope: Fields, frequencies: list[float], trained: int) -> list[float]:
    """Linear in how often a pair turned over the trained context."""
    few, many = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if many <= few:
        raise rope.error("high_freq_factor", "it must be above low_freq_factor")
    return [(trained * frequency / math.tau - few) / (many - few) for frequency in frequencies]


def _kept_by_yarn(rope: Fields, head_size: int, theta: float, trained: int) -> list[float]:
    """Linear in the pair's index, between those that turned beta_fast and beta_slow times."""
    rope.forbid("mscale", "mscale_all_dim")
    first, last = (
        head_size / 2 * math.log(trained / (math.tau * rope.number(name, turns)), theta)
        for name, turns in (("beta_fast", 32), ("beta_slow", 1))
    )
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return [1 - (dim // 2 - first) / (last - first or 1e-3) for dim in range(0, head_size, 2)]


def _float32(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])
