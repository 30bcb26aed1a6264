"""Where each tensor of a transformers checkpoint belongs in `Weights`."""

from collections.abc import Container

from torch import Tensor

from mk_runtime.models.spec import ModelSpec
from mk_runtime.models.weights import LayerWeights, Matrix, Weights

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
SCALE = "_scale"
"""Added to the name of an FP8 matrix, this names its scales."""


def named_places(spec: ModelSpec, weights: Weights, stored: Container[str]) -> dict[str, Tensor]:
    """Contiguous views that cover the weights once. `stored` decides between spellings."""
    places = {"model.norm.weight": weights.final_norm}
    if spec.tied_head:
        only_head = HEAD in stored and EMBEDDING not in stored
        places[HEAD if only_head else EMBEDDING] = weights.embedding
    else:
        places |= {EMBEDDING: weights.embedding, HEAD: weights.head}
    for index, layer in enumerate(weights.layers):
        prefix = f"model.layers.{index}."
        fused = f"{prefix}mlp.experts.gate_up_proj" in stored
        own = _attention_places(spec, layer) | _mlp_places(layer, fused)
        places |= {prefix + name: place for name, place in own.items()}
    return places


def _attention_places(spec: ModelSpec, layer: LayerWeights) -> dict[str, Tensor]:
    heads = (spec.query_heads, spec.kv_heads, spec.kv_heads)
    parts = [*layer.qkv.split(*(count * spec.head_size for count in heads)), layer.attention_out]
    places = {"input_layernorm.weight": layer.norm}
    for letter, part in zip("qkvo", parts, strict=True):
        places |= _matrix_places(f"self_attn.{letter}_proj.weight", part)
    if layer.qk_norm is not None:
        places["self_attn.q_norm.weight"], places["self_attn.k_norm.weight"] = layer.qk_norm
    return places


def _mlp_places(layer: LayerWeights, fused_experts: bool) -> dict[str, Tensor]:
    places = {} if layer.mlp_norm is None else {"post_attention_layernorm.weight": layer.mlp_norm}
    if layer.router is None:
        return places | _swiglu_places("mlp", layer.gate_up, layer.down)
    places["mlp.gate.weight"] = layer.router
    if fused_experts:
        places |= _matrix_places("mlp.experts.gate_up_proj", layer.gate_up)
        places |= _matrix_places("mlp.experts.down_proj", layer.down)
    else:
        for expert, (gate_up, down) in enumerate(zip(layer.gate_up, layer.down, strict=True)):
            places |= _swiglu_places(f"mlp.experts.{expert}", gate_up, down)
    return places


def _swiglu_places(prefix: str, gate_up: Matrix, down: Matrix) -> dict[str, Tensor]:
    places: dict[str, Tensor] = {}
    for name, part in zip(("gate", "up", "down"), (*gate_up.halves(), down), strict=True):
        places |= _matrix_places(f"{prefix}.{name}_proj.weight", part)
    return places


def _matrix_places(name: str, matrix: Matrix) -> dict[str, Tensor]:
    return {name: matrix.values} | ({} if matrix.scales is None else {name + SCALE: matrix.scales})
