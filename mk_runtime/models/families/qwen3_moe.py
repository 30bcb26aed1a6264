"""Qwen3's mixtures of experts, such as Qwen3-30B-A3B and Qwen3-Coder."""

from dataclasses import replace

from mk_runtime.models.families import qwen3
from mk_runtime.models.fields import MAX_EXPERTS, Fields
from mk_runtime.models.spec import ExpertMlp, ModelSpec

ARCHITECTURE = "Qwen3MoeForCausalLM"


def describe(config: Fields) -> ModelSpec:
    config.forbid("shared_expert_intermediate_size")
    dense = qwen3.dense_model(config.with_defaults({"num_key_value_heads": 4}))
    count_name = "num_local_experts" if config.get("num_experts") is None else "num_experts"
    count = config.integer(count_name, 128, most=MAX_EXPERTS)
    experts = ExpertMlp(
        width=config.integer("moe_intermediate_size", 768),
        experts=count,
        top_k=config.integer("num_experts_per_tok", 8, most=count),
        scoring="softmax",
        renormalise=config.flag("norm_topk_prob", False),
    )
    period = config.integer("decoder_sparse_step", 1)
    kept_dense = config.list_of("mlp_only_layers", int)
    layers = (
        layer if (index + 1) % period or index in kept_dense else replace(layer, mlp=experts)
        for index, layer in enumerate(dense.layers)
    )
    return replace(dense, family="qwen3_moe", layers=tuple(layers))
