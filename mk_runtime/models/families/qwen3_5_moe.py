"""The hybrids with experts, such as Qwen3.6-35B-A3B. Every layer has a shared expert too."""

from dataclasses import replace

from mk_runtime.models.families import qwen3_5
from mk_runtime.models.fields import MAX_EXPERTS, Fields
from mk_runtime.models.spec import ExpertMlp, ModelSpec

ARCHITECTURE = "Qwen3_5MoeForCausalLM"
MULTIMODAL_ARCHITECTURE = "Qwen3_5MoeForConditionalGeneration"


def describe(config: Fields) -> ModelSpec:
    config.require(norm_topk_prob=True, decoder_sparse_step=1)
    count = config.integer("num_experts", 256, most=MAX_EXPERTS)
    experts = ExpertMlp(
        width=config.integer("moe_intermediate_size", 512),
        experts=count,
        top_k=config.integer("num_experts_per_tok", 8, most=count),
        scoring="softmax",
        renormalise=True,
        shared_width=config.integer("shared_expert_intermediate_size", 512),
    )
    spec = qwen3_5.hybrid_model(config.with_defaults({"num_key_value_heads": 2}), experts)
    return replace(spec, family="qwen3_5_moe")
