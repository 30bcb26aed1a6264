"""The operations of `plain` for BF16 on Hopper."""

import torch
from torch import Tensor

from mk_runtime.cache.states import Updates
from mk_runtime.forward.delta_net import kernels, scan_kernels
from mk_runtime.forward.delta_net.plain import L2_EPS
from mk_runtime.forward.delta_net.spans import BLOCK_TOKENS, Spans
from mk_runtime.forward.ops.triton_launch import launch
from mk_runtime.models.spec import DeltaNet
from mk_runtime.models.weights import DeltaNetWeights
from mk_runtime.sizes import ceil_div

_CHANNEL_BLOCK = 64
_GATE_BLOCK = 512
_SCANNED_VALUES = 64
_STEPPED_VALUES = 32


def convolve(
    inputs: Tensor, weight: Tensor, old_tails: Tensor, tails: Tensor | None, spans: Spans
) -> Tensor:
    channels, _, width = weight.shape
    outputs = inputs.new_empty(inputs.shape)
    launch(
        kernels.convolve,
        (ceil_div(channels, _CHANNEL_BLOCK), len(spans.blocks)),
        inputs,
        weight,
        old_tails,
        tails,
        spans.block_tensor,
        spans.edge_tensor,
        spans.slot_tensor,
        outputs,
        CHANNELS=channels,
        WIDTH=width,
        ROW_STRIDE=inputs.stride(0),
        SLOT_STRIDE=0 if tails is None else tails.stride(0),
        TOKENS=BLOCK_TOKENS,
        BLOCK=_CHANNEL_BLOCK,
    )
    return outputs


def decays_and_betas(projected: Tensor, weights: DeltaNetWeights) -> tuple[Tensor, Tensor]:
    tokens, heads = projected.shape[0], projected.shape[1] // 2
    log_decays = projected.new_empty(tokens, heads, dtype=torch.float32)
    betas = torch.empty_like(log_decays)
    launch(
        kernels.decays_and_betas,
        (ceil_div(tokens * heads, _GATE_BLOCK),),
        projected,
        weights.step_bias,
        weights.log_rate,
        log_decays,
        betas,
        tokens,
        HEADS=heads,
        BLOCK=_GATE_BLOCK,
    )
    return log_decays, betas


def scan(
    mixer: DeltaNet, qkv: Tensor, log_decays: Tensor, betas: Tensor, pool: Tensor, spans: Spans
) -> Tensor:
    blocks, heads = len(spans.blocks), mixer.value_heads
    squares = qkv.new_empty(blocks, heads, 2, BLOCK_TOKENS, BLOCK_TOKENS)
    factors = log_decays.new_empty(blocks, heads, 4, BLOCK_TOKENS)
    outputs = qkv.new_empty(qkv.shape[0], heads, mixer.value_size)
    sizes = {
        "KEY_HEADS": mixer.key_heads,
        "HEADS": heads,
        "KEY_SIZE": mixer.key_size,
        "CHANNELS": mixer.channels,
        "TOKENS": BLOCK_TOKENS,
    }
    launch(
        scan_kernels.solve_blocks,
        (heads, blocks),
        qkv,
        log_decays,
        betas,
        spans.block_tensor,
        squares,
        factors,
        **sizes,
        L2_EPS=L2_EPS,
    )
    launch(
        scan_kernels.scan_blocks,
        (mixer.output_values // _SCANNED_VALUES, len(spans.slots)),
        qkv,
        squares,
        factors,
        spans.block_tensor,
        spans.first_blocks,
        spans.edge_tensor,
        spans.slot_tensor,
        pool,
        outputs,
        **sizes,
        VALUE_SIZE=mixer.value_size,
        SLOT_STRIDE=pool.stride(0),
        VALUES=_SCANNED_VALUES,
    )
    return outputs


def step(
    mixer: DeltaNet,
    qkv: Tensor,
    log_decays: Tensor,
    betas: Tensor,
    pool: Tensor,
    spans: Spans,
    updates: Updates,
) -> Tensor:
    outputs = qkv.new_empty(len(qkv), mixer.value_heads, mixer.value_size)
    launch(
        kernels.step,
        (len(spans.slots), mixer.value_heads * mixer.value_size // _STEPPED_VALUES),
        qkv,
        log_decays,
        betas,
        pool,
        spans.slot_tensor,
        spans.edge_tensor,
        outputs,
        updates.decays,
        updates.deltas,
        updates.keys,
        KEY_HEADS=mixer.key_heads,
        HEADS=mixer.value_heads,
        KEY_SIZE=mixer.key_size,
        VALUE_SIZE=mixer.value_size,
        SLOT_STRIDE=pool.stride(0),
        L2_EPS=L2_EPS,
        BLOCK=_STEPPED_VALUES,
    )
    return outputs
