"""Gated DeltaNet's Triton kernels, but for the scan. Tensors without a stride are contiguous."""

# mypy: ignore-errors
# Triton reads a kernel's annotations, so only its constants can have one.

import triton
import triton.language as tl


@triton.jit
def read_block(blocks, number):
    """The fields of a `Block`."""
    fields = blocks + 4 * number
    return tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3)


@triton.jit
def convolve(
    inputs,
    weight,
    old_tails,
    tails,
    blocks,
    edges,
    slots,
    outputs,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A program takes some channels of one block. A segment's last block also writes its tail."""
    TAIL: tl.constexpr = WIDTH - 1
    start, end, span, snapshot = read_block(blocks, tl.program_id(1))
    channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = channel < CHANNELS
    first = tl.load(edges + span)
    old_tail = old_tails + (span + 1) * TAIL * CHANNELS

    row = start.to(tl.int64) + tl.arange(0, TOKENS)[:, None]
    total = tl.zeros((TOKENS, BLOCK), tl.float32)
    for offset in tl.static_range(WIDTH):
        source = _input_row(inputs, old_tail, row - TAIL + offset, first, CHANNELS, ROW_STRIDE)
        tap = tl.load(weight + channel * WIDTH + offset, inside).to(tl.float32)
        total += tap * tl.load(source + channel, inside & (row < end)).to(tl.float32)
    tl.store(outputs + row * CHANNELS + channel, total * tl.sigmoid(total), inside & (row < end))

    if tails is not None:  # noqa: SIM102 - Triton decides this one as it compiles.
        if start + TOKENS >= end:
            own = tails + tl.load(slots + span).to(tl.int64) * SLOT_STRIDE + channel
            copy = tails + snapshot.to(tl.int64) * SLOT_STRIDE + channel
            ends_span = end == tl.load(edges + span + 1)
            for offset in tl.static_range(TAIL):
                last = end.to(tl.int64) - TAIL + offset
                place = _input_row(inputs, old_tail, last, first, CHANNELS, ROW_STRIDE)
                kept = tl.load(place + channel, inside)
                tl.store(own + offset * CHANNELS, kept, inside & ends_span)
                tl.store(copy + offset * CHANNELS, kept, inside & (snapshot != 0))


@triton.jit
def _input_row(inputs, old_tail, row, first, CHANNELS: tl.constexpr, ROW_STRIDE: tl.constexpr):
    """Rows before a span's `first` lie in its old tail, to whose end `old_tail` points."""
    return tl.where(row < first, old_tail + (row - first) * CHANNELS, inputs + row * ROW_STRIDE)


@triton.jit(do_not_specialize=["tokens"])
def decays_and_betas(
    projected,
    step_bias,
    log_rate,
    log_decays,
    betas,
    tokens,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    head, inside = place % HEADS, place < tokens * HEADS
    source = projected + 2 * place - head
    step = tl.load(source, inside).to(tl.float32) + tl.load(step_bias + head)
    small = tl.exp(-tl.abs(step))
    # The logarithm of 1 + small would lose the bits of a very slow decay.
    log1p = tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
    softplus = tl.maximum(step, 0) + log1p
    tl.store(log_decays + place, -softplus * tl.exp(tl.load(log_rate + head)), inside)
    tl.store(betas + place, tl.sigmoid(tl.load(source + HEADS, inside).to(tl.float32)), inside)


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
    held = pool + tl.load(slots + span).to(tl.int64) * SLOT_STRIDE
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
