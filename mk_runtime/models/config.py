"""Reads a model's JSON files. It imports no torch, so the launcher can check them at once."""

from collections.abc import Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from mk_runtime.errors import StartupError
from mk_runtime.models.families import cohere2_moe, llama, qwen3, qwen3_5, qwen3_5_moe, qwen3_moe
from mk_runtime.models.families.rope import merged_rope
from mk_runtime.models.fields import Fields, read_json
from mk_runtime.models.loader.shards import tensor_names
from mk_runtime.models.quantization import compressed_tensors, qwen_fp8
from mk_runtime.models.spec import ModelSpec

_FAMILIES = {
    "cohere2_moe": cohere2_moe,
    "llama": llama,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "qwen3_5_text": qwen3_5,
    "qwen3_5_moe_text": qwen3_5_moe,
}
# Of these, only the language model is served. Its fields are under `text_config`.
_MULTIMODAL = {"qwen3_5": qwen3_5, "qwen3_5_moe": qwen3_5_moe}
_OUTER_FIELDS = ("model_type", "architectures", "text_config")
# ModelOpt, AutoGPTQ and AutoAWQ may name their quantisation only in a file of their own.
QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")


def read_spec(
    folder: Path, fp8: bool = False, overrides: Mapping[str, Any] | None = None
) -> ModelSpec:
    """The fields of `overrides` replace those of config.json."""
    values = read_config(folder)
    tensors = tensor_names(Path(folder)) if _is_quantised(values) else ()
    try:
        spec = spec_from_config(with_overrides(values, overrides or {}), fp8, tensors)
    except StartupError as error:
        if overrides:
            raise StartupError(f"After --json-model-override-args: {error}") from None
        raise
    if spec.quantization != "stored":
        _refuse_other_quantization(folder)
    return spec


def spec_from_config(
    values: Mapping[str, Any], fp8: bool = False, tensors: Collection[str] = ()
) -> ModelSpec:
    """With `fp8`, a model that is not yet quantised will be as it loads.

    `tensors` are the names in its checkpoint, if they are known.
    """
    outer = Fields(values)
    family, config = _language_model(outer)
    config.require(is_causal=True)
    config.choice("hidden_act", ["silu", "swish"], "silu")
    config.forbid("quantization", "per_layer_config")
    spec: ModelSpec = family.describe(config)
    if spec.attention.query_heads % spec.attention.kv_heads:
        raise config.error("num_key_value_heads", "it must divide num_attention_heads")
    if spec.attention.head_size % 2:
        raise config.error("head_dim", "RoPE needs an even head size")
    spec = _as_stored(spec, config if config.get("quantization_config") else outer, tensors)
    return compressed_tensors.quantised_on_load(spec) if fp8 else spec


def with_overrides(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A multimodal model's fields may be overridden at the top, or within `text_config`."""
    if not isinstance(text := values.get("text_config"), dict):
        return {**values, **overrides, **merged_rope(Fields(values), Fields(overrides))}
    nested = Fields(overrides).section("text_config")
    inner = {name: each for name, each in overrides.items() if name not in _OUTER_FIELDS}
    inner |= {name: nested.get(name) for name in nested.names()}
    return {**values, **overrides, "text_config": with_overrides(text, inner)}


def language_model_fields(folder: Path, overrides: Mapping[str, Any]) -> Fields:
    return _language_model(Fields(with_overrides(read_config(folder), overrides)))[1]


def _language_model(config: Fields) -> tuple[ModuleType, Fields]:
    """Its family and its fields."""
    kind = config.choice("model_type", [*_FAMILIES, *_MULTIMODAL])
    if kind in _FAMILIES:
        config.require(architectures=[_FAMILIES[kind].ARCHITECTURE])
        return _FAMILIES[kind], config
    family = _MULTIMODAL[kind]
    names = [[family.MULTIMODAL_ARCHITECTURE], [family.ARCHITECTURE]]
    config.choice("architectures", names, names[0])
    config.forbid("quantization")
    tied = {"tie_word_embeddings": config.flag("tie_word_embeddings", False)}
    return family, config.section("text_config").with_defaults(tied)


def _is_quantised(values: Mapping[str, Any]) -> bool:
    config = Fields(values)
    return any(each.get("quantization_config") for each in (config, config.section("text_config")))


def _as_stored(spec: ModelSpec, config: Fields, tensors: Collection[str]) -> ModelSpec:
    name = "quantization_config" if config.get("quantization_config") else "compression_config"
    if not config.get(name):
        return spec
    scheme = config.section(name)
    if scheme.choice("quant_method", ["compressed-tensors", "fp8"]) == "fp8":
        return qwen_fp8.as_stored(spec, scheme, tensors)
    return compressed_tensors.as_stored(spec, scheme)


def _refuse_other_quantization(folder: Path) -> None:
    for path in (Path(folder, name) for name in QUANTIZATION_FILES):
        if path.exists():
            raise StartupError(
                f"{path} says that the weights are quantised in a format that is not supported: "
                "use the BF16 checkpoint, with --quantization fp8 if you wish."
            )


def read_config(folder: Path) -> dict[str, Any]:
    return read_json(Path(folder, "config.json"))


def eos_token_ids(folder: Path) -> frozenset[int]:
    """Every id that `config.json` or `generation_config.json` says ends a reply."""
    ids = _eos_token_ids_in(Path(folder, "config.json"))
    generation = Path(folder, "generation_config.json")
    return frozenset(ids + _eos_token_ids_in(generation) if generation.exists() else ids)


def _eos_token_ids_in(path: Path) -> list[int]:
    config = Fields(read_json(path))
    value = config.get("eos_token_id", config.section("text_config").get("eos_token_id"))
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int and 0 <= token < 2**31 for token in ids):
        raise StartupError(f"In {path}, eos_token_id must be a token id or a list of them.")
    return ids
