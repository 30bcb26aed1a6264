"""The operations of `plain` for BF16 on Hopper. The scan is SGLang's."""

from torch import Tensor

from mk_runtime.cache.states import Updates
from mk_runtime.forward.delta_net import kernels
from mk_runtime.forward.delta_net.plain import L2_EPS, heads_of
from mk_runtime.forward.delta_net.spans import Spans
from mk_runtime.forward.ops.triton_launch import launch
from mk_runtime.models.spec import DeltaNet
from mk_runtime.sizes import ceil_div

_CHANNEL_BLOCK = 1024
_VALUE_BLOCK = 32


def convolve(extended: Tensor, windows: Tensor, weight: Tensor) -> Tensor:
    channels, _, width = weight.shape
    outputs = extended.new_empty(len(windows), channels)
    launch(
        kernels.convolve,
        (len(windows), ceil_div(channels, _CHANNEL_BLOCK)),
        extended,
        windows,
        weight,
        outputs,
        CHANNELS=channels,
        WIDTH=width,
        BLOCK=_CHANNEL_BLOCK,
    )
    return outputs


def scan(
    mixer: DeltaNet, qkv: Tensor, log_decays: Tensor, betas: Tensor, matrices: Tensor, spans: Spans
) -> Tensor:
    # Importing it asks the driver about the GPU.
    from sglang.kernels.ops.attention.fla.chunk import chunk_gated_delta_rule

    outputs, *_ = chunk_gated_delta_rule(
        *(each[None] for each in (*heads_of(mixer, qkv), log_decays, betas)),
        initial_state=matrices,
        initial_state_indices=spans.numbers,
        cu_seqlens=spans.edge_tensor,
        use_qk_l2norm_in_kernel=True,
    )
    result: Tensor = outputs[0]
    return result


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
        (len(spans.slots), mixer.value_heads * mixer.value_size // _VALUE_BLOCK),
        qkv,
        log_decays,
        betas,
        pool,
        spans.slots,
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
        BLOCK=_VALUE_BLOCK,
    )
    return outputs
