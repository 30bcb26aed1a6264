"""Llama, and the models that share its `model_type`, such as SmolLM2."""

from mk_runtime.models.families.rope import read_rope
from mk_runtime.models.fields import MAX_HEAD_SIZE, MAX_LAYERS, Fields
from mk_runtime.models.spec import Attention, DenseMlp, LayerSpec, ModelSpec

ARCHITECTURE = "LlamaForCausalLM"


def describe(config: Fields) -> ModelSpec:
    config.require(rope_interleaved=False)
    config.forbid("sliding_window")
    return sequential_model(config)


def sequential_model(config: Fields, qk_norm: bool = False) -> ModelSpec:
    hidden_size = config.integer("hidden_size")
    query_heads = config.integer("num_attention_heads")
    head_size = config.integer("head_dim", hidden_size // query_heads, most=MAX_HEAD_SIZE)
    rope, max_positions = read_rope(config, head_size, "halves", default_positions=2048)
    kv_heads = config.integer("num_key_value_heads", query_heads)
    eps = config.number("rms_norm_eps", 1e-6)
    mixer = Attention(query_heads, kv_heads, head_size, rope, qk_norm_eps=eps if qk_norm else None)
    layer = LayerSpec(mixer, DenseMlp(config.integer("intermediate_size")))
    return ModelSpec(
        family="llama",
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden_size,
        layers=(layer,) * config.integer("num_hidden_layers", most=MAX_LAYERS),
        block="sequential",
        norm_eps=eps,
        tied_head=config.flag("tie_word_embeddings", False),
        logit_scale=1.0,
        max_positions=max_positions,
    )
