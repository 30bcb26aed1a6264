"""Where each tensor of a transformers checkpoint belongs in `Weights`."""

from collections.abc import Container

from torch import Tensor

from mk_runtime.models.quantization.modules import mixer_modules
from mk_runtime.models.spec import LayerSpec, ModelSpec
from mk_runtime.models.weights import DeltaNetWeights, LayerWeights, Matrix, Weights

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
OTHER_MODELS = ("model.visual.", "mtp.")
"""What a checkpoint may hold beside the language model: a vision tower, and a draft model."""

Places = dict[str, Tensor | Matrix]


def named_places(spec: ModelSpec, weights: Weights, stored: Container[str]) -> dict[str, Matrix]:
    """Contiguous views that cover the weights once. `stored` decides between spellings."""
    is_nested = "model.language_model.layers.0.input_layernorm.weight" in stored
    model = "model.language_model." if is_nested else "model."
    embedding = f"{model}embed_tokens.weight"
    places: Places = {f"{model}norm.weight": weights.final_norm}
    if spec.tied_head:
        only_head = HEAD in stored and embedding not in stored
        places[HEAD if only_head else embedding] = weights.embedding
    else:
        places |= {embedding: weights.embedding, HEAD: weights.head}
    for index, layer in enumerate(weights.layers):
        places |= layer_places(f"{model}layers.{index}.", spec.layers[index], layer, stored)
    return _as_matrices(places)


def layer_places(
    prefix: str, spec: LayerSpec, layer: LayerWeights, stored: Container[str]
) -> dict[str, Matrix]:
    fused = f"{prefix}mlp.experts.gate_up_proj" in stored
    own = _mixer_places(spec, layer) | _mlp_places(layer, fused)
    return _as_matrices({prefix + name: place for name, place in own.items()})


def _as_matrices(places: Places) -> dict[str, Matrix]:
    return {name: p if isinstance(p, Matrix) else Matrix(p) for name, p in places.items()}


def _mixer_places(spec: LayerSpec, layer: LayerWeights) -> Places:
    parts = [*layer.qkv.split(*spec.mixer.projections), layer.attention_out]
    places: Places = {"input_layernorm.weight": layer.norm}
    for module, part in zip(mixer_modules(spec), parts, strict=True):
        places[f"{module}.weight"] = part
    if layer.delta_net:
        places |= _delta_net_places(layer.delta_net)
    if layer.qk_norm is not None:
        places["self_attn.q_norm.weight"], places["self_attn.k_norm.weight"] = layer.qk_norm
    if layer.kv_scales is not None:
        places["self_attn.k_scale"], places["self_attn.v_scale"] = layer.kv_scales[:, None]
    return places


def _delta_net_places(weights: DeltaNetWeights) -> Places:
    step, beta = weights.step_and_beta.chunk(2)
    return {
        "linear_attn.conv1d.weight": weights.convolution,
        "linear_attn.in_proj_a.weight": step,
        "linear_attn.in_proj_b.weight": beta,
        "linear_attn.dt_bias": weights.step_bias,
        "linear_attn.A_log": weights.log_rate,
        "linear_attn.norm.weight": weights.head_norm,
    }


def _mlp_places(layer: LayerWeights, fused_experts: bool) -> Places:
    places: Places = {}
    if layer.mlp_norm is not None:
        places["post_attention_layernorm.weight"] = layer.mlp_norm
    if layer.router is None:
        return places | _swiglu_places("mlp", layer.gate_up, layer.down)
    places["mlp.gate.weight"] = layer.router
    if layer.shared_gate is not None:
        assert layer.shared_gate_up and layer.shared_down
        places["mlp.shared_expert_gate.weight"] = layer.shared_gate
        places |= _swiglu_places("mlp.shared_expert", layer.shared_gate_up, layer.shared_down)
    if fused_experts:
        places |= {"mlp.experts.gate_up_proj": layer.gate_up, "mlp.experts.down_proj": layer.down}
    else:
        for expert, (gate_up, down) in enumerate(zip(layer.gate_up, layer.down, strict=True)):
            places |= _swiglu_places(f"mlp.experts.{expert}", gate_up, down)
    return places


def _swiglu_places(prefix: str, gate_up: Matrix, down: Matrix) -> Places:
    parts = zip(("gate", "up", "down"), (*gate_up.halves(), down), strict=True)
    return {f"{prefix}.{name}_proj.weight": part for name, part in parts}
