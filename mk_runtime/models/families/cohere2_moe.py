"""Cohere's mixture of experts, the family of North Mini Code."""

from dataclasses import replace

from mk_runtime.models.families.rope import read_rope
from mk_runtime.models.fields import MAX_EXPERTS, MAX_HEAD_SIZE, MAX_LAYERS, Fields
from mk_runtime.models.spec import Attention, DenseMlp, ExpertMlp, LayerSpec, ModelSpec

ARCHITECTURE = "Cohere2MoeForCausalLM"
_FULL, _SLIDING = "full_attention", "sliding_attention"


def describe(config: Fields) -> ModelSpec:
    config.require(
        num_shared_experts=0, use_parallel_block=True, use_gated_activation=True, use_qk_norm=False
    )
    if config.get("rms_norm_eps") is None:
        raise config.error("rms_norm_eps", "the LayerNorm that this selects is not supported")
    query_heads = config.integer("num_attention_heads")
    head_size = config.integer("head_dim", 128, most=MAX_HEAD_SIZE)
    rope, max_positions = read_rope(config, head_size, "adjacent", default_positions=8192)
    kv_heads = config.integer("num_key_value_heads", query_heads)
    return ModelSpec(
        family="cohere2_moe",
        vocab_size=config.integer("vocab_size"),
        hidden_size=config.integer("hidden_size"),
        layers=_layers(config, Attention(query_heads, kv_heads, head_size, rope)),
        block="parallel",
        norm_eps=config.number("rms_norm_eps"),
        tied_head=config.flag("tie_word_embeddings", True),
        logit_scale=config.number("logit_scale", 0.0625),
        max_positions=max_positions,
    )


def _layers(config: Fields, rotary: Attention) -> tuple[LayerSpec, ...]:
    count = config.integer("num_hidden_layers", most=MAX_LAYERS)
    prefix = config.integer("first_k_dense_replace", 0, least=0, most=count)
    prefix_period = config.integer("prefix_dense_sliding_window_pattern", 1)
    period = config.integer("sliding_window_pattern", 4)
    attention_kinds = config.per_layer(
        "layer_types",
        [_FULL, _SLIDING],
        _pattern(prefix, prefix_period) + _pattern(count - prefix, period),
    )
    mlp_kinds = config.per_layer(
        "mlp_layer_types", ["dense", "sparse"], ["dense"] * prefix + ["sparse"] * (count - prefix)
    )
    width = config.integer("intermediate_size")
    dense = DenseMlp(config.integer("prefix_dense_intermediate_size", width))
    experts = _experts(config, width)

    def mixer(attention: str, mlp: str) -> Attention:
        if attention == _SLIDING:
            return replace(rotary, window=_window(config))
        return rotary if mlp == "dense" and prefix_period == 1 else replace(rotary, rope=None)

    return tuple(
        LayerSpec(mixer(attention, mlp), dense if mlp == "dense" else experts)
        for attention, mlp in zip(attention_kinds, mlp_kinds, strict=True)
    )


def _pattern(count: int, period: int) -> list[str]:
    return [_SLIDING if (index + 1) % period else _FULL for index in range(count)]


def _experts(config: Fields, width: int) -> ExpertMlp:
    experts = config.integer("num_experts", 8, most=MAX_EXPERTS)
    top_k = config.integer("num_experts_per_tok", 2, most=experts)
    if config.choice("expert_selection_fn", ["sigmoid", "softmax"], "softmax") == "softmax":
        # This family takes the softmax of the chosen logits alone, whatever norm_topk_prob says.
        return ExpertMlp(width, experts, top_k, "softmax", renormalise=True)
    return ExpertMlp(width, experts, top_k, "sigmoid", config.flag("norm_topk_prob", True))


def _window(config: Fields) -> int:
    return config.integer("sliding_window", None if config.is_null("sliding_window") else 4096)
