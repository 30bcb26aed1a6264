"""The delta rule over a prompt, in two Triton kernels. `plain._block` has the same arithmetic.

`solve_blocks` does all that does not depend on the state, for every block at once. For each block
and head it leaves two `squares` of `[token, earlier token]`:

0. turns the values, less what the old state recalls for their keys, into the deltas;
1. turns the deltas into their share of the outputs.

It also leaves four rows of `factors`, which hold the decays and the L2 norms of queries and keys:

0. for the old state times a key;
1. for the old state times a query;
2. for a delta as it enters the new state;
3. for the old state as it enters the new one, the same at every token.

`scan_blocks` then walks through each span's blocks with the state in registers.
"""

# mypy: ignore-errors
# Triton reads a kernel's annotations, so only its constants can have one.

import triton
import triton.language as tl

from mk_runtime.forward.delta_net.kernels import read_block


@triton.jit
def solve_blocks(
    qkv,
    log_decays,
    betas,
    blocks,
    squares,
    factors,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TOKENS: tl.constexpr,
    L2_EPS: tl.constexpr,
):
    """A program takes one head of one block. Tokens past the segment's end change nothing."""
    head, block = tl.program_id(0), tl.program_id(1).to(tl.int64)
    start, end, _, _ = read_block(blocks, block)
    token = tl.arange(0, TOKENS)
    row = start.to(tl.int64) + token
    live = row < end
    source = qkv + row[:, None] * CHANNELS + head // (HEADS // KEY_HEADS) * KEY_SIZE
    source += tl.arange(0, KEY_SIZE)[None, :]
    queries = tl.load(source, live[:, None], 0)
    keys = tl.load(source + KEY_HEADS * KEY_SIZE, live[:, None], 0)
    query_scale = tl.rsqrt((_sum_of_squares(queries) + L2_EPS) * KEY_SIZE)
    key_scale = tl.rsqrt(_sum_of_squares(keys) + L2_EPS)
    beta = tl.load(betas + row * HEADS + head, live, 0)
    so_far = tl.cumsum(tl.load(log_decays + row * HEADS + head, live, 0), 0)
    whole = tl.min(so_far, 0)

    factors += (block * HEADS + head) * 4 * TOKENS + token
    tl.store(factors, key_scale * tl.exp(so_far))
    tl.store(factors + TOKENS, query_scale * tl.exp(so_far))
    tl.store(factors + 2 * TOKENS, key_scale * tl.exp(whole - so_far))
    tl.store(factors + 3 * TOKENS, tl.exp(whole))

    later, earlier = token[:, None], token[None, :]
    kept = tl.exp(tl.minimum(so_far[:, None] - so_far[None, :], 0)) * key_scale[None, :]
    squares += (block * HEADS + head) * 2 * TOKENS * TOKENS + later * TOKENS + earlier
    scores = tl.dot(queries, keys.T) * kept * query_scale[:, None]
    tl.store(squares + TOKENS * TOKENS, tl.where(later >= earlier, scores, 0))
    overlaps = tl.dot(keys, keys.T) * kept * (beta * key_scale)[:, None]
    inverse = _invert_unit_triangle(tl.where(later > earlier, overlaps, 0), TOKENS)
    tl.store(squares, inverse * beta[None, :])


@triton.jit
def _sum_of_squares(rows):
    rows = rows.to(tl.float32)
    return tl.sum(rows * rows, 1)


@triton.jit
def _invert_unit_triangle(below, SIZE: tl.constexpr):
    """The inverse of the identity plus `below`, from diagonal blocks that double in size.

    The inverse of [[A, 0], [C, B]] has -B^-1 C A^-1 in C's place. No entry here exceeds 1, so FP16
    is as exact as TF32.
    """
    tl.static_assert(SIZE == 2**6)
    apart = tl.arange(0, SIZE)[:, None] ^ tl.arange(0, SIZE)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -below, 0.0))
    negated = (-below).to(tl.float16)
    for level in tl.static_range(1, 6):
        corners, halves = tl.where(apart >> level == 1, negated, 0.0), inverse.to(tl.float16)
        inverse = tl.dot(tl.dot(halves, corners).to(tl.float16), halves, inverse)
    return inverse


@triton.jit
def scan_blocks(
    qkv,
    squares,
    factors,
    blocks,
    first_blocks,
    edges,
    slots,
    pool,
    outputs,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TOKENS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    VALUES: tl.constexpr,
):
    """A program takes some rows of one head's matrix through one span.

    Values, deltas and outputs are `[value, token]`. What depends on the state is then always the
    left side of a product, which tensor cores read from registers.
    """
    KEY_VALUES: tl.constexpr = KEY_HEADS * KEY_SIZE
    first_value, span = tl.program_id(0) * VALUES, tl.program_id(1)
    head, value = first_value // VALUE_SIZE, first_value + tl.arange(0, VALUES)
    token, dim = tl.arange(0, TOKENS), tl.arange(0, KEY_SIZE)
    key_places = token[:, None] * CHANNELS + dim[None, :]
    value_places = token[:, None] * CHANNELS + value[None, :]
    output_places = token[:, None] * HEADS * VALUE_SIZE + value[None, :]
    square_places = token[:, None] * TOKENS + token[None, :]
    own_query = head // (HEADS // KEY_HEADS) * KEY_SIZE
    slot = tl.load(slots + span).to(tl.int64)
    matrix_places = value[:, None] * KEY_SIZE + dim[None, :]
    matrix = tl.load(pool + slot * SLOT_STRIDE + matrix_places)

    first, done = tl.load(first_blocks + span), tl.load(edges + span)
    while done < tl.load(edges + span + 1):
        start, end, _, snapshot = read_block(blocks, first)
        count = tl.cdiv(end - start, TOKENS)
        # Naming the stages here makes Triton prefetch every load, and not just those of products.
        for index in tl.range(count, num_stages=3):
            row, solved = start + index * TOKENS, (first + index).to(tl.int64) * HEADS + head
            source, live = qkv + row.to(tl.int64) * CHANNELS, token[:, None] < end - row
            queries = tl.load(source + own_query + key_places, live, 0)
            keys = tl.load(source + KEY_VALUES + own_query + key_places, live, 0)
            values = tl.load(source + 2 * KEY_VALUES + value_places, live, 0)
            square, factor = squares + solved * 2 * TOKENS * TOKENS, factors + solved * 4 * TOKENS

            rounded = matrix.to(keys.dtype)
            recalled = tl.dot(rounded, keys.T) * tl.load(factor + token[None, :])
            solver = tl.load(square + square_places).T
            # With a product of their own, the values need not pass through registers.
            deltas = tl.dot((-recalled).to(keys.dtype), solver, tl.dot(values.T, solver))
            output = tl.dot(rounded, queries.T) * tl.load(factor + TOKENS + token[None, :])
            shares = tl.load(square + TOKENS * TOKENS + square_places)
            output = tl.dot(deltas.to(keys.dtype), shares.T, output)
            deltas *= tl.load(factor + 2 * TOKENS + token[None, :])
            matrix *= tl.load(factor + 3 * TOKENS + tl.arange(0, VALUES)[:, None])
            matrix = tl.dot(deltas.to(keys.dtype), keys, matrix)
            target = outputs + row.to(tl.int64) * HEADS * VALUE_SIZE
            tl.store(target + output_places, output.to(keys.dtype).T, live)
        if snapshot != 0:
            tl.store(pool + snapshot.to(tl.int64) * SLOT_STRIDE + matrix_places, matrix)
        first, done = first + count, end
    tl.store(pool + slot * SLOT_STRIDE + matrix_places, matrix)
