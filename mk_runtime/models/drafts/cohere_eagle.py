"""Cohere's EAGLE head, the format of North Mini Code's draft model."""

from dataclasses import replace

from mk_runtime.models.families.rope import read_rope
from mk_runtime.models.fields import MAX_HEAD_SIZE, MAX_LAYERS, Fields
from mk_runtime.models.spec import Attention, DenseMlp, LayerSpec, ModelSpec

ARCHITECTURE = "EagleCohereForCausalLM"
_FULL, _SLIDING = "full_attention", "sliding_attention"


def describe(config: Fields, target: ModelSpec) -> ModelSpec:
    """The embedding and the head are the target's, and so is the scale of the logits."""
    config.require(
        norm_type="rms_norm",
        transformer_block_type="parallel",
        position_embedding_type="rope_gptj",
        use_gated_activation=True,
        use_qk_norm=False,
    )
    hidden_size, query_heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    head_size = config.integer("head_dim", hidden_size // query_heads, most=MAX_HEAD_SIZE)
    rope, _ = read_rope(config, head_size, "adjacent", target.max_positions)
    kv_heads = config.integer("num_key_value_heads", query_heads)
    mixer = Attention(query_heads, kv_heads, head_size, rope, first_key=1)
    mlp = DenseMlp(config.integer("intermediate_size"))
    return ModelSpec(
        family="cohere_eagle",
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden_size,
        layers=tuple(LayerSpec(replace(mixer, window=each), mlp) for each in _windows(config)),
        block="parallel",
        norm_eps=config.number("rms_norm_eps", config.get("layer_norm_eps")),
        tied_head=True,
        logit_scale=target.logit_scale,
        max_positions=target.max_positions,
        has_biases=True,
    )


def _windows(config: Fields) -> list[int | None]:
    count = config.integer("num_hidden_layers", most=MAX_LAYERS)
    usual = _SLIDING if config.get("sliding_window") else _FULL
    kinds = config.per_layer("layer_types", [_FULL, _SLIDING], [usual] * count)
    return [config.integer("sliding_window") if kind == _SLIDING else None for kind in kinds]
