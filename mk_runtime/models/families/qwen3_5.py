"""The dense hybrids of Qwen3.5, 3.6 and 3.8: Gated DeltaNet layers between gated attention."""

from mk_runtime.models.families.rope import read_rope
from mk_runtime.models.fields import MAX_HEAD_SIZE, MAX_LAYERS, Fields
from mk_runtime.models.spec import Attention, DeltaNet, DenseMlp, ExpertMlp, LayerSpec, ModelSpec

ARCHITECTURE = "Qwen3_5ForCausalLM"
MULTIMODAL_ARCHITECTURE = "Qwen3_5ForConditionalGeneration"
_FULL, _LINEAR = "full_attention", "linear_attention"
_MAX_CONV_WIDTH = 16


def describe(config: Fields) -> ModelSpec:
    config = config.with_defaults({"num_key_value_heads": 4})
    return hybrid_model(config, DenseMlp(config.integer("intermediate_size")))


def hybrid_model(config: Fields, mlp: DenseMlp | ExpertMlp) -> ModelSpec:
    config.require(attn_output_gate=True)
    config.choice("output_gate_type", ["swish", "silu"], "swish")
    config.forbid("sliding_window", "mlp_only_layers")
    eps = config.number("rms_norm_eps", 1e-6)
    head_size = config.integer("head_dim", 256, most=MAX_HEAD_SIZE)
    rope, max_positions = read_rope(config, head_size, "halves", 32_768, default_share=0.25)
    heads = config.integer("num_attention_heads"), config.integer("num_key_value_heads")
    attention = Attention(*heads, head_size, rope, qk_norm_eps=eps, gated=True)
    layers = {_FULL: LayerSpec(attention, mlp), _LINEAR: LayerSpec(_delta_net(config), mlp)}
    return ModelSpec(
        family="qwen3_5",
        vocab_size=config.integer("vocab_size"),
        hidden_size=config.integer("hidden_size"),
        layers=tuple(layers[kind] for kind in _layer_types(config)),
        block="sequential",
        norm_eps=eps,
        tied_head=config.flag("tie_word_embeddings", False),
        logit_scale=1.0,
        max_positions=max_positions,
        centred_norms=True,
    )


def _layer_types(config: Fields) -> list[str]:
    count = config.integer("num_hidden_layers", most=MAX_LAYERS)
    period = config.integer("full_attention_interval", 4)
    pattern = [_LINEAR if (index + 1) % period else _FULL for index in range(count)]
    if _FULL not in (kinds := config.per_layer("layer_types", [_FULL, _LINEAR], pattern)):
        raise config.error("layer_types", f"at least one layer must be {_FULL}")
    return kinds


def _delta_net(config: Fields) -> DeltaNet:
    mixer = DeltaNet(
        key_heads=config.integer("linear_num_key_heads", 16),
        value_heads=config.integer("linear_num_value_heads", 32),
        key_size=config.integer("linear_key_head_dim", 128, most=MAX_HEAD_SIZE),
        value_size=config.integer("linear_value_head_dim", 128, most=MAX_HEAD_SIZE),
        conv_width=config.integer("linear_conv_kernel_dim", 4, least=2, most=_MAX_CONV_WIDTH),
    )
    if mixer.value_heads % mixer.key_heads:
        raise config.error("linear_num_key_heads", "it must divide linear_num_value_heads")
    return mixer
