"""The Triton kernels behind `fused_ops`, but for the experts' and those in `row_kernels`.

Every tensor is contiguous. No kernel specialises on the batch, so a warm-up compiles all that a
server will need.
"""

# mypy: ignore-errors
# Triton reads a kernel's annotations, so only its constants can have one.

import triton
import triton.language as tl


@triton.jit
def rotate_and_store(
    qkv,
    qk_norm,
    cos_sin,
    kv_scales,
    slots,
    queries,
    keys,
    values,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    GATED: tl.constexpr,
    TURNED: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    ADJACENT: tl.constexpr,
    NORM_EPS: tl.constexpr,
    FP8_MAX: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    """A program takes one token and a block of heads, numbered through queries, keys and values."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    dim = tl.arange(0, DIM_BLOCK)[None, :]
    key_head = head - QUERY_HEADS
    value_head = key_head - KV_HEADS
    inside = (dim < HEAD_SIZE) & (value_head < KV_HEADS)
    source = qkv + (token * (QUERY_HEADS + 2 * KV_HEADS) + head) * HEAD_SIZE
    if GATED:  # Skip the gates of all earlier queries.
        source += (token * QUERY_HEADS + tl.minimum(head, QUERY_HEADS)) * HEAD_SIZE
    half: tl.constexpr = TURNED // 2
    if ADJACENT:
        pair, partner = dim // 2, dim ^ 1
    else:
        pair, partner = dim % half, (dim + half) % TURNED
    projected = tl.load(source + dim, mask=inside, other=0)
    own = projected.to(tl.float32)
    other = tl.load(source + partner, mask=inside).to(tl.float32)

    if qk_norm is not None:
        inverse_rms = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / HEAD_SIZE + NORM_EPS)
        weights = qk_norm + tl.where(key_head < 0, 0, HEAD_SIZE)
        own *= inverse_rms * tl.load(weights + dim, mask=inside)
        other *= inverse_rms * tl.load(weights + partner, mask=inside)
    if cos_sin is not None:
        cosine = tl.load(cos_sin + token * TURNED + pair, mask=dim < TURNED)
        sine = tl.load(cos_sin + token * TURNED + half + pair, mask=dim < TURNED)
        rotated = own * cosine + other * tl.where(dim < partner, -sine, sine)
        own = rotated if TURNED == HEAD_SIZE else tl.where(dim < TURNED, rotated, own)
    x = tl.where(value_head < 0, own.to(projected.dtype), projected)

    slot = tl.load(slots + token)
    cell = (slot // PAGE_TOKENS * KV_HEADS * PAGE_TOKENS + slot % PAGE_TOKENS) * HEAD_SIZE + dim
    head_stride: tl.constexpr = PAGE_TOKENS * HEAD_SIZE
    is_key = (key_head >= 0) & (value_head < 0)
    tl.store(queries + (token * QUERY_HEADS + head) * HEAD_SIZE + dim, x, inside & (key_head < 0))
    if keys.dtype.element_ty.is_fp8():
        x = x.to(tl.float32)
        if kv_scales is not None:
            x /= tl.load(kv_scales + tl.where(value_head < 0, 0, 1))
        x = tl.clamp(x, -FP8_MAX, FP8_MAX, tl.PropagateNan.ALL)
    tl.store(keys + cell + key_head * head_stride, x, inside & is_key)
    tl.store(values + cell + value_head * head_stride, x, inside & (value_head >= 0))


@triton.jit
def quantise_rows(
    inputs,
    values,
    scales,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    FP8_MAX: tl.constexpr,
    LEAST_SCALE: tl.constexpr,
):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(inputs + row * WIDTH + column, mask=column < WIDTH, other=0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x), 0) / FP8_MAX, LEAST_SCALE)
    tl.store(scales + row, scale)
    tl.store(values + row * WIDTH + column, x / scale, column < WIDTH)
