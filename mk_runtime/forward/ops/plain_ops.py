"""A layer's operations other than attention, in plain PyTorch, for any device and dtype."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mk_runtime.forward.ops.activations import Activations
from mk_runtime.models.quantization.fp8_rows import FP8, FP8_MAX
from mk_runtime.models.spec import Attention, ExpertMlp, ModelSpec
from mk_runtime.models.weights import LayerWeights, Matrix, Weights
from mk_runtime.sizes import PAGE_TOKENS


def prepared(weights: Weights) -> Weights:
    """The same memory, in matrices that multiply with this back end's kernels."""
    return weights


def rotation_of(angles: Tensor, gain: float) -> Tensor:
    """Float32 `[token, cosine or sine, pair]`."""
    return torch.stack((angles.cos(), angles.sin()), 1) * gain


def rotate_and_store(
    mixer: Attention,
    qkv: Tensor,
    qk_norm: Tensor | None,
    cos_sin: Tensor | None,
    kv_scales: Tensor | None,
    slots: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    """Write the new keys and values to their slots, and return queries as `[token, head, dim]`."""
    heads, queries = qkv.view(len(qkv), -1, mixer.head_size), mixer.query_heads
    if mixer.gated:
        heads = torch.cat([heads[:, : 2 * queries : 2], heads[:, 2 * queries :]], 1)
    rotated = norm_and_rotate(mixer, heads[:, : -mixer.kv_heads], queries, qk_norm, cos_sin)
    pages, offsets = slots // PAGE_TOKENS, slots % PAGE_TOKENS
    key_scale, value_scale = (1.0, 1.0) if kv_scales is None else kv_scales
    keys[pages, :, offsets] = as_cached(rotated[:, queries:], keys.dtype, key_scale)
    values[pages, :, offsets] = as_cached(heads[:, -mixer.kv_heads :], values.dtype, value_scale)
    return rotated[:, :queries].contiguous()


def as_cached(rows: Tensor, dtype: torch.dtype, scale: Tensor | float) -> Tensor:
    """FP8 has no infinity, so without the clamp a large value would become NaN."""
    return (rows.float() / scale).clamp_(-FP8_MAX, FP8_MAX).to(FP8) if dtype == FP8 else rows


def norm_and_rotate(
    mixer: Attention, heads: Tensor, queries: int, qk_norm: Tensor | None, cos_sin: Tensor | None
) -> Tensor:
    """`heads` is `[token, head, dim]`: that many queries, and then keys."""
    changed = heads
    if qk_norm is not None:
        changed = F.rms_norm(heads.float(), [mixer.head_size], eps=mixer.qk_norm_eps)
        changed[:, :queries] *= qk_norm[0]
        changed[:, queries:] *= qk_norm[1]
    if mixer.rope and cos_sin is not None:
        changed = _rotate(changed, cos_sin, mixer.rope.pairing == "adjacent")
    return changed.to(heads.dtype)


def norm(
    spec: ModelSpec, rows: Tensor, weight: Tensor, reader: Matrix | None = None
) -> Activations:
    """`reader`, here and below, is the matrix that will multiply the result."""
    if spec.centred_norms:  # In BF16, 1 + weight would lose most of the weight's bits.
        normed = F.rms_norm(rows, weight.shape, None, spec.norm_eps)
        return Activations(normed.addcmul_(normed, weight))
    return Activations(F.rms_norm(rows, weight.shape, weight, spec.norm_eps))


def swiglu(
    gate_up: Tensor, reader: Matrix | None = None, row_gates: Tensor | None = None
) -> Tensor:
    """The sigmoid of `row_gates`, which is `[row, 1]`, multiplies the result."""
    gate, up = gate_up.chunk(2, -1)
    inner = F.silu(gate) * up
    return inner if row_gates is None else inner.mul_(row_gates.sigmoid())


def gate_heads(
    heads: Tensor, gates: Tensor, head_norm: Tensor | None, eps: float, reader: Matrix | None = None
) -> Tensor:
    """Attention's heads take their gates' sigmoid. DeltaNet's are normed, and take their SiLU."""
    if head_norm is None:
        return (heads * gates.sigmoid()).flatten(1)
    return F.rms_norm(heads, head_norm.shape, head_norm, eps).mul_(F.silu(gates)).flatten(1)


def choose_experts(mlp: ExpertMlp, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's experts as int32, and their weights. Both are `[token, top_k]`."""
    chosen = logits.topk(mlp.top_k, sorted=False).indices
    return chosen.int(), expert_scores(mlp, logits, chosen)


def expert_scores(mlp: ExpertMlp, logits: Tensor, chosen: Tensor) -> Tensor:
    scores = logits.sigmoid() if mlp.scoring == "sigmoid" else logits.softmax(1)
    scores = scores.gather(1, chosen.long())
    return scores / scores.sum(1, keepdim=True) if mlp.renormalise else scores


def add_experts(
    residual: Tensor, normed: Activations, layer: LayerWeights, chosen: Tensor, scores: Tensor
) -> None:
    """Add each token's `chosen` experts to `residual`, weighted by their float32 `scores`."""
    order = chosen.flatten().argsort(stable=True)
    counts = chosen.flatten().bincount().tolist()
    tokens_of = (order // chosen.shape[1]).split(counts)
    scores_of = scores.flatten()[order, None].split(counts)
    total = residual.to(torch.float32, copy=True)
    for expert, tokens in enumerate(tokens_of):
        if len(tokens):
            inner = swiglu(layer.gate_up[expert].linear(normed.rows[tokens]))
            total.index_add_(0, tokens, layer.down[expert].linear(inner) * scores_of[expert])
    residual.copy_(total)


def _rotate(heads: Tensor, cos_sin: Tensor, adjacent: bool) -> Tensor:
    cosine, sine = cos_sin[:, None].unbind(2)
    if (turned := 2 * cosine.shape[-1]) < heads.shape[-1]:
        return torch.cat([_rotate(heads[..., :turned], cos_sin, adjacent), heads[..., turned:]], -1)
    pair_shape, pair_axis = ((-1, 2), -1) if adjacent else ((2, -1), -2)
    first, second = heads.unflatten(-1, pair_shape).unbind(pair_axis)
    rotated = (first * cosine - second * sine, second * cosine + first * sine)
    return torch.stack(rotated, pair_axis).flatten(-2)
