"""The Triton kernels around FlashInfer's attention. Every tensor is contiguous."""

# mypy: ignore-errors
# Triton reads a kernel's annotations, so only its constants can have one.

import triton
import triton.language as tl


@triton.jit
def gather_pages(
    keys,
    values,
    pages,
    gathered_keys,
    gathered_values,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
):
    """A program copies one head of one page into `[token, head, dimension]`, and widens FP8."""
    index, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token, dimension = tl.arange(0, PAGE_TOKENS)[:, None], tl.arange(0, HEAD_SIZE)[None, :]
    page = tl.load(pages + index).to(tl.int64)
    source = ((page * HEADS + head) * PAGE_TOKENS + token) * HEAD_SIZE + dimension
    target = ((index * PAGE_TOKENS + token) * HEADS + head) * HEAD_SIZE + dimension
    tl.store(gathered_keys + target, tl.load(keys + source))
    tl.store(gathered_values + target, tl.load(values + source))


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    outputs,
    output_lse,
    parts,
    parts_lse,
    splits,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
):
    """Merges attention over other keys into `outputs`, by log-sum-exp in base 2.

    `outputs` is `[token, head, dim]`, and `parts` is `[split, token, head of its group, KV head,
    dim]`. A program takes a block of one token's heads.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    token, tokens = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    dim, live = tl.arange(0, HEAD_SIZE)[None, :], head < HEADS
    row = token * HEADS + head
    peak = tl.load(output_lse + row, live, 0)
    mass = tl.full(peak.shape, 1, tl.float32)
    total = tl.load(outputs + row * HEAD_SIZE + dim, live, 0).to(tl.float32)
    for split in range(splits):
        other = (split * tokens + token) * HEADS + head % GROUP * KV_HEADS + head // GROUP
        lse = tl.load(parts_lse + other, live, 0)
        part = tl.load(parts + other * HEAD_SIZE + dim, live, 0).to(tl.float32)
        new_peak = tl.maximum(peak, lse)
        old_weight, weight = tl.exp2(peak - new_peak), tl.exp2(lse - new_peak)
        total, mass, peak = total * old_weight + part * weight, mass * old_weight + weight, new_peak
    tl.store(outputs + row * HEAD_SIZE + dim, total / mass, live)
