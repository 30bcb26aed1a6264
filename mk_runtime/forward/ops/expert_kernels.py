"""The Triton kernels of a layer's experts. Every tensor is contiguous.

A choice is one token's use of one expert, numbered `token * TOP_K + rank`. Rows are never sorted
by expert: each expert gets a list of its choices, through which its products read and write.
"""

# mypy: ignore-errors
# Triton reads a kernel's annotations, so only its constants can have one.

import triton
import triton.language as tl


@triton.jit
def choose_experts(
    logits,
    chosen,
    scores,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SOFTMAX: tl.constexpr,
    RENORMALISE: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
):
    """A program takes one token. Its experts are distinct whatever the logits, NaN included."""
    token = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, EXPERT_BLOCK)
    left = expert < EXPERTS
    logit = tl.load(logits + token * EXPERTS + expert, mask=left, other=-float("inf"))
    score = tl.softmax(logit, 0) if SOFTMAX else tl.sigmoid(logit)
    logit = tl.where(logit == logit, logit, float("inf"))
    rank = tl.full((EXPERT_BLOCK,), TOP_K, tl.int32)
    for place in tl.static_range(TOP_K):
        peak = tl.max(tl.where(left, logit, -float("inf")), 0)
        best = tl.min(tl.where(left & (logit == peak), expert, EXPERTS), 0)
        rank = tl.where(expert == best, place, rank)
        left &= expert != best
    if RENORMALISE:
        score /= tl.sum(tl.where(rank < TOP_K, score, 0), 0)
    tl.store(chosen + token * TOP_K + rank, expert, rank < TOP_K)
    tl.store(scores + token * TOP_K + rank, score, rank < TOP_K)


@triton.jit(do_not_specialize=["tokens"])
def list_choices(
    chosen,
    tokens,
    lists,
    counts,
    TOP_K: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
):
    """A program fills the start of one expert's row of `lists`, which is `[expert, token]`."""
    expert = tl.program_id(0)
    rank = tl.arange(0, RANK_BLOCK)[None, :]
    count = 0
    for first in range(0, tokens, TOKEN_BLOCK):
        token = first + tl.arange(0, TOKEN_BLOCK)[:, None]
        choice = token * TOP_K + rank
        own = tl.load(chosen + choice, mask=(token < tokens) & (rank < TOP_K), other=-1) == expert
        found = tl.max(tl.where(own, choice, -1), 1)
        listed = (found >= 0).to(tl.int32)
        tl.store(lists + expert * tokens + count + tl.cumsum(listed, 0) - 1, found, found >= 0)
        count += tl.sum(listed, 0)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["tokens", "input_rows"])
def project(
    inputs,
    input_scales,
    matrices,
    scales,
    outputs,
    lists,
    counts,
    tokens,
    input_rows,
    EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    CHOICES_A_ROW: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Write an output row for each choice. A program takes a tile of one expert's product.

    `matrices` describes `[expert and part, output, input]`. If its blocks have two parts, those are
    gate and up, and SwiGLU joins them. The grid may be too long, since the host has no counts.
    FP8 inputs and FP8 matrices come with a scale for each row, and others with None. With a
    `SCALE_BLOCK`, the matrices have one for each square block of that size, and FP8 inputs have
    `[block, input_rows]`.
    """
    # Programs that run together then share an expert, whose matrix comes from memory only once.
    column_blocks: tl.constexpr = (OUTPUTS - 1) // matrices.block_shape[1] + 1
    tile, column_block = tl.program_id(0) // column_blocks, tl.program_id(0) % column_blocks
    every = tl.arange(0, EXPERT_BLOCK)
    tiles = tl.cdiv(tl.load(counts + every, mask=every < EXPERTS, other=0), ROWS)
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32), 0)
    if expert < EXPERTS:
        first = (tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * ROWS
        listed, rows = lists + expert * tokens + first, tl.load(counts + expert) - first
        where = (listed, rows, expert, column_block, input_rows)
        if ROWS > 64 and rows <= ROWS // 2:  # An SM multiplies 64 rows at the least.
            _tile(inputs, input_scales, matrices, scales, outputs, where,
                  INPUTS, OUTPUTS, CHOICES_A_ROW, SCALE_BLOCK, ROWS // 2)  # fmt: skip
        else:
            _tile(inputs, input_scales, matrices, scales, outputs, where,
                  INPUTS, OUTPUTS, CHOICES_A_ROW, SCALE_BLOCK, ROWS)  # fmt: skip


@triton.jit
def _tile(
    inputs,
    input_scales,
    matrices,
    scales,
    outputs,
    where,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    CHOICES_A_ROW: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
):
    listed, rows, expert, column_block, input_rows = where
    PARTS: tl.constexpr = matrices.block_shape[0]
    COLUMNS: tl.constexpr = matrices.block_shape[1]
    DEPTH: tl.constexpr = matrices.block_shape[2]
    live = tl.arange(0, ROWS)[:, None] < rows
    choice = tl.load(listed + tl.arange(0, ROWS)[:, None], mask=live, other=0).to(tl.int64)
    depth = tl.arange(0, DEPTH)[None, :]
    source = inputs + choice // CHOICES_A_ROW * INPUTS + depth
    place = tl.arange(0, PARTS * COLUMNS)
    rounded_blocks: tl.constexpr = SCALE_BLOCK and input_scales is not None
    if input_scales is not None:
        input_scales += choice // CHOICES_A_ROW
    if rounded_blocks:
        # The tile's columns of one part lie within one block, so a step has a scale for each part.
        STEPS: tl.constexpr = INPUTS // SCALE_BLOCK
        scales += (expert * PARTS * OUTPUTS + column_block * COLUMNS) // SCALE_BLOCK * STEPS
        last_part = scales + (PARTS - 1) * OUTPUTS // SCALE_BLOCK * STEPS
    elif SCALE_BLOCK:
        within = tl.minimum(column_block * COLUMNS + place % COLUMNS, OUTPUTS - 1)
        block_row = ((expert * PARTS + place // COLUMNS) * OUTPUTS + within) // SCALE_BLOCK
        scales += block_row[:, None] * (INPUTS // SCALE_BLOCK)

    total = tl.zeros((ROWS, PARTS * COLUMNS), tl.float32)
    for first in range(0, INPUTS, DEPTH):
        inside = live if INPUTS % DEPTH == 0 else live & (first + depth < INPUTS)
        x = tl.load(source + first, mask=inside, other=0.0)
        block = matrices.load([expert * PARTS, column_block * COLUMNS, first])
        block = block.reshape(PARTS * COLUMNS, DEPTH)
        if rounded_blocks:
            step = first // DEPTH
            row_scale = tl.load(input_scales + step * input_rows)
            left, right = row_scale * tl.load(scales + step), row_scale * tl.load(last_part + step)
            total += tl.dot(x, block.T) * tl.where(place[None, :] < COLUMNS, left, right)
        else:
            if SCALE_BLOCK:
                block = block.to(tl.float32) * tl.load(scales + first // SCALE_BLOCK)
            total = tl.dot(x, block.to(x.dtype).T, total)
    if input_scales is not None and not SCALE_BLOCK:
        total *= tl.load(input_scales)
    if scales is not None and not SCALE_BLOCK:
        row = column_block * COLUMNS + place[None, :] % COLUMNS
        part = expert * PARTS + place[None, :] // COLUMNS
        total *= tl.load(scales + part * OUTPUTS + row, row < OUTPUTS)

    if PARTS == 2:
        gate, up = total.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
        total = gate * tl.sigmoid(gate) * up
    column = column_block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tl.store(outputs + choice * OUTPUTS + column, total, live & (column < OUTPUTS))


@triton.jit
def add_weighted_rows(
    residual, rows, scores, HIDDEN: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < HIDDEN
    total = tl.load(residual + token * HIDDEN + column, mask=inside).to(tl.float32)
    for rank in tl.static_range(TOP_K):
        choice = token * TOP_K + rank
        row = tl.load(rows + choice * HIDDEN + column, mask=inside)
        total += tl.load(scores + choice) * row.to(tl.float32)
    tl.store(residual + token * HIDDEN + column, total, inside)
