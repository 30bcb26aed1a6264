"""Rotary frequencies from a config, rounded to float32 where transformers rounds them."""

import math
import re
import struct
from typing import Any, Literal

from mk_runtime.models.fields import Fields
from mk_runtime.models.spec import Rope

_MOST_STRETCH = 1024
# transformers 4 writes rope_theta and rope_scaling. Version 5 puts both in rope_parameters.
_SECTIONS = ("rope_scaling", "rope_parameters")
_UNSCALED_FIELDS = ("rope_theta", "partial_rotary_factor")
# They divide the pairs among three axes of an image. For text, all three have the same position.
_MULTIMODAL_FIELDS = ("mrope_section", "mrope_interleaved")
_TRAINED = "original_max_position_embeddings"
_FIELDS_OF_KIND = {
    "default": (),
    "llama3": ("factor", _TRAINED, "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", _TRAINED, "attention_factor", "beta_fast", "beta_slow", "truncate"),
}


def read_rope(
    config: Fields,
    head_size: int,
    pairing: Literal["adjacent", "halves"],
    default_positions: int,
    default_share: float | None = None,
) -> tuple[Rope, int]:
    """Also returns the model's number of positions, which YaRN may raise.

    A family that turns only a share of each head gives a `default_share`.
    """
    rope = _section(config)
    kind = rope.choice(_kind_field(rope), list(_FIELDS_OF_KIND), "default")
    _refuse_other_fields(config, rope, kind, _MULTIMODAL_FIELDS if default_share else ())
    places = (rope, config, config.section("rope_parameters"))
    size = _turned_size(places, head_size, default_share)
    place = next((each for each in places if each.get("rope_theta") is not None), config)
    if (theta := place.number("rope_theta", 10_000.0)) <= 1:
        raise place.error("rope_theta", "it must be above 1")
    powers = (theta ** _float32(dim / size) for dim in range(0, size, 2))
    frequencies = [_float32(1 / _float32(power)) for power in powers]
    positions = config.integer("max_position_embeddings", default_positions)

    if kind == "default":
        return Rope(tuple(frequencies), pairing), positions
    trained = config.integer(_TRAINED, rope.integer(_TRAINED, positions))
    factor = rope.number("factor")
    if not 1 <= factor <= _MOST_STRETCH:
        raise rope.error("factor", f"it must be from 1 to {_MOST_STRETCH}")
    if kind == "llama3":
        kept = _kept_by_llama3(rope, frequencies, trained)
        return Rope(_stretch(frequencies, kept, factor), pairing), positions
    kept = _kept_by_yarn(rope, size, theta, trained)
    gain = rope.number("attention_factor", 1 + 0.1 * math.log(factor))
    stretched = Rope(_stretch(frequencies, kept, factor), pairing, gain)
    return stretched, max(positions, int(trained * factor))


def merged_rope(config: Fields, overrides: Fields) -> dict[str, Any]:
    """As in SGLang, an override of RoPE keeps the fields that it does not name.

    If it is null or of another kind, it keeps only those that do not describe the old scaling.
    """
    if not {*_SECTIONS, "rope_theta"} & set(overrides.names()):
        return {}
    old, new = _section(config), _section(overrides)
    kind = old.get(_kind_field(old))
    replaces = new.get(_kind_field(new), kind) != kind or any(map(overrides.is_null, _SECTIONS))
    merged = {name: old.get(name) for name in (_UNSCALED_FIELDS if replaces else old.names())}
    theta = old.get("rope_theta", config.section("rope_parameters").get("rope_theta"))
    merged["rope_theta"] = overrides.get("rope_theta", theta)
    merged |= {name: new.get(name) for name in new.names()}
    merged = {name: value for name, value in merged.items() if value is not None}
    return {"rope_scaling": None, "rope_parameters": merged}


def _section(config: Fields) -> Fields:
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def _kind_field(rope: Fields) -> str:
    return "type" if rope.get("rope_type") is None else "rope_type"


def _turned_size(places: tuple[Fields, ...], head_size: int, default_share: float | None) -> int:
    if default_share is None:
        for place in places:
            place.require(partial_rotary_factor=1.0)
        return head_size
    name = "partial_rotary_factor"
    place = next((each for each in places if each.get(name) is not None), places[0])
    if (size := int(head_size * place.number(name, default_share))) not in range(
        2, head_size + 1, 2
    ):
        raise place.error(name, "it must give an even number of a head's dimensions")
    return size


def _refuse_other_fields(config: Fields, rope: Fields, kind: str, unused: tuple[str, ...]) -> None:
    """A RoPE field that went unread would give fluent but wrong text."""
    rope.require(type=kind)
    known = ("type", "rope_type", *_UNSCALED_FIELDS, *_FIELDS_OF_KIND[kind], *unused)
    for name in rope.names():
        if name not in known and rope.get(name) is not None:
            raise rope.error(name, f"RoPE of the type {kind} is implemented without that field")
    about_rope = filter(re.compile(r"(^|_)(m?rope|rotary)(_|$)").search, config.names())
    config.forbid(*(name for name in about_rope if name not in (*_SECTIONS, *_UNSCALED_FIELDS)))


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
