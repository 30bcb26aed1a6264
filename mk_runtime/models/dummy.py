"""Random weights that behave enough like trained ones to benchmark with.

Plain Gaussian weights do not. Attention averages every row towards one vector, so a batch
collapses onto a few experts, and a tied head predicts the input token again.
"""

import torch
from torch import Tensor

from mk_runtime.models.loader.memory import allocate_weights
from mk_runtime.models.spec import ExpertMlp, ModelSpec
from mk_runtime.models.weights import Matrix, Weights

_LOGIT_SPREAD = 2.5
# Sharp enough that a few keys stand out among thousands, so attention is not an average.
_SCORE_SPREAD = 2.5
# Rows with like contexts get like attention outputs, so more would draw their routing together.
_ATTENTION_GAIN = 0.5
# The RMS of silu(gate) * up, for standard normal gate and up.
_SWIGLU_RMS = 0.6
# A recurrent head then remembers between a few tokens and a thousand.
_STEP_BIASES = -7, -1


def dummy_weights(
    spec: ModelSpec, dtype: torch.dtype, device: torch.device | str, seed: int = 0
) -> Weights:
    """Keys and values come out with unit variance, so `randn` can stand in for cached ones."""
    device = torch.device(device)
    weights = allocate_weights(spec, dtype, device)
    generator = torch.Generator(device).manual_seed(seed)

    def normal(tensor: Tensor, gain: float) -> Tensor:
        return tensor.normal_(0, gain / tensor.shape[-1] ** 0.5, generator=generator)

    def matrix(place: Matrix, gain: float) -> None:
        place.store(normal(place.values.to(dtype), gain))  # Only a quantised one is copied.

    def norm(tensor: Tensor) -> None:
        tensor.uniform_(0.75, 1.25, generator=generator)

    # Each MLP adds as much as the embedding did, so the residual grows as the root of the depth.
    step = _LOGIT_SPREAD / spec.hidden_size**0.5
    normal(weights.embedding, _LOGIT_SPREAD)
    for layer, layer_spec in zip(weights.layers, spec.layers, strict=True):
        norm(layer.norm)
        if layer.delta_net:
            matrix(layer.qkv, 1)
            normal(layer.delta_net.convolution, 1)
            normal(layer.delta_net.step_and_beta, 1)
            layer.delta_net.step_bias.uniform_(*_STEP_BIASES, generator=generator)
            layer.delta_net.log_rate.zero_()
            norm(layer.delta_net.head_norm)
        else:
            matrix(layer.qkv[: layer_spec.mixer.projections[0]], _SCORE_SPREAD)
            matrix(layer.qkv[layer_spec.mixer.projections[0] :], 1)
        matrix(layer.attention_out, step * _ATTENTION_GAIN)
        if layer.qk_norm is not None:
            norm(layer.qk_norm)
            layer.qk_norm[0] *= _SCORE_SPREAD
        if layer.mlp_norm is not None:
            norm(layer.mlp_norm)
        if layer.router is not None:
            normal(layer.router, 1)
        matrix(layer.gate_up, 1)
        mixing = _mixing_gain(layer_spec.mlp) if isinstance(layer_spec.mlp, ExpertMlp) else 1
        matrix(layer.down, step / (_SWIGLU_RMS * mixing))
        if layer.shared_gate is not None:
            assert layer.shared_gate_up and layer.shared_down
            normal(layer.shared_gate, 1)
            matrix(layer.shared_gate_up, 1)
            matrix(layer.shared_down, step / _SWIGLU_RMS)
    norm(weights.final_norm)
    # With half the signs flipped, a token's own embedding no longer raises its logit.
    weights.final_norm[::2].neg_()
    weights.final_norm.div_(spec.logit_scale)
    if not spec.tied_head:
        normal(weights.head, _LOGIT_SPREAD)
    if spec.centred_norms:
        in_layers = (n for each in weights.layers for n in (each.norm, each.mlp_norm, each.qk_norm))
        for weight in weights.final_norm, *(each for each in in_layers if each is not None):
            weight.sub_(1)
    return weights


def _mixing_gain(mlp: ExpertMlp) -> float:
    """Roughly how much larger the weighted sum of experts is than one expert's output."""
    unit_scores = mlp.scoring == "sigmoid" and not mlp.renormalise
    return float(mlp.top_k ** (0.5 if unit_scores else -0.5))
