"""The Triton kernels of Gated DeltaNet. Every tensor is contiguous, but for the pool's slots."""

# mypy: ignore-errors
# Triton reads a kernel's annotations, so only its constants can have one.

import triton
import triton.language as tl


@triton.jit
def convolve(
    extended,
    windows,
    weight,
    outputs,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channel < CHANNELS
    source = extended + tl.load(windows + token) * CHANNELS + channel
    total = tl.zeros((BLOCK,), tl.float32)
    for offset in tl.static_range(WIDTH):
        tap = tl.load(weight + channel * WIDTH + offset, mask=inside).to(tl.float32)
        total += tap * tl.load(source + offset * CHANNELS, mask=inside).to(tl.float32)
    tl.store(outputs + token * CHANNELS + channel, total * tl.sigmoid(total), inside)


@triton.jit
def step(
    qkv,
    log_decays,
    betas,
    pool,
    slots,
    edges,
    outputs,
    decays,
    deltas,
    keys,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    L2_EPS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A program takes a block of the rows of one head's matrix through one span's tokens."""
    KEY_VALUES: tl.constexpr = KEY_HEADS * KEY_SIZE
    span, first_row = tl.program_id(0), tl.program_id(1) * BLOCK
    head, row, dim = (
        first_row // VALUE_SIZE,
        first_row + tl.arange(0, BLOCK),
        tl.arange(0, KEY_SIZE),
    )
    own_key = head // (HEADS // KEY_HEADS) * KEY_SIZE + dim
    held = pool + tl.load(slots + span) * SLOT_STRIDE
    matrix = tl.load(held + row[:, None] * KEY_SIZE + dim[None, :])
    for token in range(tl.load(edges + span), tl.load(edges + span + 1)):
        source = qkv + token * (2 * KEY_VALUES + HEADS * VALUE_SIZE)
        query = tl.load(source + own_key).to(tl.float32)
        key = tl.load(source + KEY_VALUES + own_key).to(tl.float32)
        value = tl.load(source + 2 * KEY_VALUES + row).to(tl.float32)
        query *= tl.rsqrt((tl.sum(query * query, 0) + L2_EPS) * KEY_SIZE)
        key *= tl.rsqrt(tl.sum(key * key, 0) + L2_EPS)
        place = token * HEADS + head
        decay = tl.exp(tl.load(log_decays + place))
        matrix *= decay
        delta = tl.load(betas + place) * (value - tl.sum(matrix * key[None, :], 1))
        matrix += delta[:, None] * key[None, :]
        tl.store(outputs + token * HEADS * VALUE_SIZE + row, tl.sum(matrix * query[None, :], 1))
        tl.store(deltas + token * HEADS * VALUE_SIZE + row, delta)
        if first_row % VALUE_SIZE == 0:
            tl.store(decays + place, decay)
            tl.store(keys + place * KEY_SIZE + dim, key)
