"""Where each tensor of a transformers checkpoint belongs in `Weights`."""

from collections.abc import Container

from torch import Tensor

from mk_runtime.models.spec import Attention, ModelSpec
from mk_runtime.models.weights import LayerWeights, Matrix, Weights

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

Places = dict[str, Tensor | Matrix]


def named_places(spec: ModelSpec, weights: Weights, stored: Container[str]) -> dict[str, Matrix]:
    """Contiguous views that cover the weights once. `stored` decides between spellings."""
    places: Places = {"model.norm.weight": weights.final_norm}
    if spec.tied_head:
        only_head = HEAD in stored and EMBEDDING not in stored
        places[HEAD if only_head else EMBEDDING] = weights.embedding
    else:
        places |= {EMBEDDING: weights.embedding, HEAD: weights.head}
    for index, layer in enumerate(weights.layers):
        prefix = f"model.layers.{index}."
        fused = f"{prefix}mlp.experts.gate_up_proj" in stored
        own = _attention_places(spec.layers[index].mixer, layer) | _mlp_places(layer, fused)
        places |= {prefix + name: place for name, place in own.items()}
    return {name: p if isinstance(p, Matrix) else Matrix(p) for name, p in places.items()}


def _attention_places(mixer: Attention, layer: LayerWeights) -> Places:
    parts = [*layer.qkv.split(mixer.query_values, *[mixer.kv_values // 2] * 2), layer.attention_out]
    places: Places = {"input_layernorm.weight": layer.norm}
    for letter, part in zip("qkvo", parts, strict=True):
        places[f"self_attn.{letter}_proj.weight"] = part
    if layer.qk_norm is not None:
        places["self_attn.q_norm.weight"], places["self_attn.k_norm.weight"] = layer.qk_norm
    if layer.kv_scales is not None:
        places["self_attn.k_scale"], places["self_attn.v_scale"] = layer.kv_scales[:, None]
    return places


def _mlp_places(layer: LayerWeights, fused_experts: bool) -> Places:
    places: Places = {}
    if layer.mlp_norm is not None:
        places["post_attention_layernorm.weight"] = layer.mlp_norm
    if layer.router is None:
        return places | _swiglu_places("mlp", layer.gate_up, layer.down)
    places["mlp.gate.weight"] = layer.router
    if fused_experts:
        places |= {"mlp.experts.gate_up_proj": layer.gate_up, "mlp.experts.down_proj": layer.down}
    else:
        for expert, (gate_up, down) in enumerate(zip(layer.gate_up, layer.down, strict=True)):
            places |= _swiglu_places(f"mlp.experts.{expert}", gate_up, down)
    return places


def _swiglu_places(prefix: str, gate_up: Matrix, down: Matrix) -> Places:
    parts = zip(("gate", "up", "down"), (*gate_up.halves(), down), strict=True)
    return {f"{prefix}.{name}_proj.weight": part for name, part in parts}
