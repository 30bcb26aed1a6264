"""Gated DeltaNet in plain PyTorch, for any device and dtype. It computes in float32.

For each token, a head's matrix S decays, and then takes a step of size beta towards mapping the key
to the value: S += delta key^T, where delta = beta (value - S key). The output is S query.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from mk_runtime.cache.states import Updates
from mk_runtime.forward.delta_net.spans import Spans
from mk_runtime.models.spec import DeltaNet
from mk_runtime.models.weights import DeltaNetWeights

L2_EPS = 1e-6


def convolve(
    inputs: Tensor, weight: Tensor, old_tails: Tensor, tails: Tensor | None, spans: Spans
) -> Tensor:
    """SiLU of a depthwise convolution, in which each span's inputs follow its entry in `old_tails`.

    `tails` is by slot, and gets the last inputs of each span and of each snapshot.
    """
    total, length = torch.zeros(inputs.shape, device=inputs.device), old_tails.shape[1]
    for span, (start, end) in enumerate(pairwise(spans.edges)):
        extended = torch.cat([old_tails[span], inputs[start:end]])
        for offset, taps in enumerate(weight[:, 0].float().T):
            total[start:end].addcmul_(extended[offset : offset + end - start], taps)
        if tails is not None:
            tails[spans.slots[span]] = extended[-length:]
            for row, slot in spans.snapshots.items():
                if start < row <= end:
                    tails[slot] = extended[row - start :][:length]
    return F.silu(total, inplace=True).to(inputs.dtype)


def decays_and_betas(projected: Tensor, weights: DeltaNetWeights) -> tuple[Tensor, Tensor]:
    """Both are float32 `[token, head]`, and the decays are logarithms."""
    steps, betas = projected.float().chunk(2, 1)
    log_decays = F.softplus(steps + weights.step_bias).mul_(weights.log_rate.exp()).neg_()
    return log_decays, betas.sigmoid()


def scan(
    mixer: DeltaNet, qkv: Tensor, log_decays: Tensor, betas: Tensor, pool: Tensor, spans: Spans
) -> Tensor:
    """Advance the spans' matrices, and take their snapshots. Returns `[token, head, value]`."""
    outputs = []
    for block in spans.blocks:
        rows, matrix = block.rows, pool[spans.slots[block.span]]
        output, deltas, keys = _block(mixer, qkv[rows], log_decays[rows], betas[rows], matrix)
        so_far = log_decays[rows].T.cumsum(1)[..., None]
        matrix.mul_(so_far[:, -1:].exp())
        matrix.baddbmm_(deltas.mT, keys * (so_far[:, -1:] - so_far).exp())
        if rows.stop in spans.snapshots:
            pool[spans.snapshots[rows.stop]] = matrix
        outputs.append(output)
    return torch.cat(outputs)


def step(
    mixer: DeltaNet,
    qkv: Tensor,
    log_decays: Tensor,
    betas: Tensor,
    pool: Tensor,
    spans: Spans,
    updates: Updates,
) -> Tensor:
    """As `scan` for a few tokens a span, but it only reads the pool, and fills `updates`."""
    outputs = []
    for matrix, (start, end) in zip(pool[spans.slot_tensor], pairwise(spans.edges), strict=True):
        rows = slice(start, end)
        output, deltas, keys = _block(mixer, qkv[rows], log_decays[rows], betas[rows], matrix)
        updates.deltas[rows], updates.keys[rows] = deltas.transpose(0, 1), keys.transpose(0, 1)
        outputs.append(output)
    torch.exp(log_decays, out=updates.decays)
    return torch.cat(outputs)


def _heads_of(mixer: DeltaNet, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each `[token, head, dim]`."""
    queries, keys, values = qkv.split([mixer.key_values, mixer.key_values, mixer.output_values], 1)
    key_shape, value_shape = (-1, mixer.key_size), (-1, mixer.value_size)
    return (
        queries.unflatten(1, key_shape),
        keys.unflatten(1, key_shape),
        values.unflatten(1, value_shape),
    )


def _block(
    mixer: DeltaNet, qkv: Tensor, log_decays: Tensor, betas: Tensor, matrix: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The outputs of some tokens that follow `matrix`, and their deltas and keys by head.

    Each delta depends linearly on those before it, so one triangular solve gives them all.
    """
    queries, keys, values = (each.transpose(0, 1) for each in _heads_of(mixer, qkv.float()))
    queries, keys = (
        (each * (each.square().sum(2, keepdim=True) + L2_EPS).rsqrt()).repeat_interleave(
            mixer.value_heads // mixer.key_heads, 0
        )
        for each in (queries, keys)
    )
    betas, so_far = betas.T[..., None], log_decays.T.cumsum(1)[..., None]
    kept, kept_between = so_far.exp(), (so_far - so_far.mT).tril().exp().tril()
    deltas = torch.linalg.solve_triangular(
        betas * kept_between * (keys @ keys.mT),
        betas * (values - kept * (keys @ matrix.mT)),
        upper=False,
        unitriangular=True,
    )
    outputs = kept * (queries @ matrix.mT) + (kept_between * (queries @ keys.mT)) @ deltas
    return (outputs * mixer.key_size**-0.5).transpose(0, 1).to(qkv.dtype), deltas, keys
