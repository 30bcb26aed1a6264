"""A layer's operations other than attention, in plain PyTorch, for any device and dtype."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mk_runtime.cache.pools import PAGE_TOKENS
from mk_runtime.models.spec import ExpertMlp, ModelSpec
from mk_runtime.models.weights import LayerWeights, Matrix


def linear(rows: Tensor, matrix: Matrix) -> Tensor:
    """FP8 values are exact in any wider type, so the scales are applied to the result."""
    product = F.linear(rows, matrix.values.to(rows.dtype))
    return product if matrix.scales is None else product.mul_(matrix.scales.T)


def add_linear(residual: Tensor, rows: Tensor, matrix: Matrix) -> None:
    if matrix.scales is None:
        residual.addmm_(rows, matrix.values.T)
    else:
        residual.add_(linear(rows, matrix))


def rotate_and_store(
    spec: ModelSpec,
    qkv: Tensor,
    qk_norm: Tensor | None,
    cos_sin: Tensor | None,
    slots: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    """Write the new keys and values to their slots, and return queries as `[token, head, dim]`.

    `cos_sin` is float32 `[token, cosine or sine, pair]`, or None in a layer without RoPE.
    """
    heads = qkv.view(len(qkv), -1, spec.head_size)
    queries_and_keys, new_values = heads[:, : -spec.kv_heads], heads[:, -spec.kv_heads :]
    queries_and_keys = norm_and_rotate(spec, queries_and_keys, spec.query_heads, qk_norm, cos_sin)
    pages, offsets = slots // PAGE_TOKENS, slots % PAGE_TOKENS
    keys[pages, :, offsets] = queries_and_keys[:, spec.query_heads :]
    values[pages, :, offsets] = new_values
    return queries_and_keys[:, : spec.query_heads].contiguous()


def norm_and_rotate(
    spec: ModelSpec, heads: Tensor, queries: int, qk_norm: Tensor | None, cos_sin: Tensor | None
) -> Tensor:
    """`heads` is `[token, head, dim]`: that many queries, and then keys."""
    changed = heads
    if qk_norm is not None:
        changed = F.rms_norm(heads.float(), [spec.head_size], eps=spec.norm_eps)
        changed[:, :queries] *= qk_norm[0]
        changed[:, queries:] *= qk_norm[1]
    if cos_sin is not None:
        changed = _rotate(changed, cos_sin, spec.rope.pairing == "adjacent")
    return changed.to(heads.dtype)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


def choose_experts(mlp: ExpertMlp, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's experts as int32, and their weights. Both are `[token, top_k]`."""
    chosen = logits.topk(mlp.top_k, sorted=False).indices
    return chosen.int(), expert_scores(mlp, logits, chosen)


def expert_scores(mlp: ExpertMlp, logits: Tensor, chosen: Tensor) -> Tensor:
    scores = logits.sigmoid() if mlp.scoring == "sigmoid" else logits.softmax(1)
    scores = scores.gather(1, chosen.long())
    return scores / scores.sum(1, keepdim=True) if mlp.renormalise else scores


def add_experts(
    spec: ModelSpec,
    residual: Tensor,
    normed: Tensor,
    layer: LayerWeights,
    chosen: Tensor,
    scores: Tensor,
) -> None:
    """Add each token's `chosen` experts to `residual`, weighted by their float32 `scores`."""
    order = chosen.flatten().argsort(stable=True)
    counts = chosen.flatten().bincount().tolist()
    tokens_of = (order // chosen.shape[1]).split(counts)
    scores_of = scores.flatten()[order, None].split(counts)
    total = residual.to(torch.float32, copy=True)
    for expert, tokens in enumerate(tokens_of):
        if len(tokens):
            inner = swiglu(linear(normed[tokens], layer.gate_up[expert]))
            total.index_add_(0, tokens, linear(inner, layer.down[expert]) * scores_of[expert])
    residual.copy_(total)


def _rotate(heads: Tensor, cos_sin: Tensor, adjacent: bool) -> Tensor:
    cosine, sine = cos_sin[:, None].unbind(2)
    pair_shape, pair_axis = ((-1, 2), -1) if adjacent else ((2, -1), -2)
    first, second = heads.unflatten(-1, pair_shape).unbind(pair_axis)
    rotated = (first * cosine - second * sine, second * cosine + first * sine)
    return torch.stack(rotated, pair_axis).flatten(-2)
