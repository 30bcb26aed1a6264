"""Qwen3's dense models: Llama's layers, with a norm on each query and key head."""

from dataclasses import replace

from mk_runtime.models.families import llama
from mk_runtime.models.fields import Fields
from mk_runtime.models.spec import ModelSpec

ARCHITECTURE = "Qwen3ForCausalLM"


def describe(config: Fields) -> ModelSpec:
    return dense_model(config.with_defaults({"head_dim": 128, "num_key_value_heads": 32}))


def dense_model(config: Fields) -> ModelSpec:
    config.require(use_sliding_window=False)
    config = config.with_defaults({"max_position_embeddings": 32768})
    spec = llama.sequential_model(config, qk_norm=True)
    config.per_layer("layer_types", ["full_attention"], ["full_attention"] * len(spec.layers))
    return replace(spec, family="qwen3")
