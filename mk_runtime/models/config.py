"""Reads a model's JSON files. It imports no torch, so the launcher can check them at once."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from mk_runtime.errors import StartupError
from mk_runtime.models.families import cohere2_moe, llama, qwen3, qwen3_moe
from mk_runtime.models.families.rope import merged_rope
from mk_runtime.models.fields import Fields, read_json
from mk_runtime.models.loader.shards import tensor_names
from mk_runtime.models.quantization import compressed_tensors, qwen_fp8
from mk_runtime.models.spec import ModelSpec

_FAMILIES = {"cohere2_moe": cohere2_moe, "llama": llama, "qwen3": qwen3, "qwen3_moe": qwen3_moe}
# ModelOpt, AutoGPTQ and AutoAWQ may name their quantisation only in a file of their own.
QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")


def read_spec(
    folder: Path, fp8: bool = False, overrides: Mapping[str, Any] | None = None
) -> ModelSpec:
    """The fields of `overrides` replace those of config.json."""
    values = read_config(folder)
    tensors = tensor_names(Path(folder)) if values.get("quantization_config") else ()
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
    config = Fields(values)
    family = _FAMILIES[config.choice("model_type", list(_FAMILIES))]
    config.require(architectures=[family.ARCHITECTURE], is_causal=True)
    config.choice("hidden_act", ["silu", "swish"], "silu")
    config.forbid("quantization", "per_layer_config")
    spec: ModelSpec = family.describe(config)
    if any(layer.mixer.query_heads % layer.mixer.kv_heads for layer in spec.layers):
        raise config.error("num_key_value_heads", "it must divide num_attention_heads")
    if any(layer.mixer.head_size % 2 for layer in spec.layers):
        raise config.error("head_dim", "RoPE needs an even head size")
    spec = _as_stored(spec, config, tensors)
    return compressed_tensors.quantised_on_load(spec) if fp8 else spec


def with_overrides(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    return {**values, **overrides, **merged_rope(Fields(values), Fields(overrides))}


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
    value = read_json(path).get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int and 0 <= token < 2**31 for token in ids):
        raise StartupError(f"In {path}, eos_token_id must be a token id or a list of them.")
    return ids
