"""The Triton kernels that make the input of a product. A program takes some blocks of one row.

Each writes to `outputs`, or rounds to FP8 into the fields of a `RoundedRows`, or both. What is not
wanted is None. The grid has a program for each row of padding too.
"""

# mypy: ignore-errors
# Triton reads a kernel's annotations, so only its constants can have one.

import triton
import triton.language as tl

from mk_runtime.models.quantization import fp8_rows, qwen_fp8

BLOCK = tl.constexpr(qwen_fp8.BLOCK)
FP8_MAX = tl.constexpr(fp8_rows.FP8_MAX)
LEAST_SCALE = tl.constexpr(fp8_rows.LEAST_SCALE)


@triton.jit
def _place(rows, WIDTH: tl.constexpr, BLOCKS: tl.constexpr):
    """The program's row, its columns as `[block, column]`, and which of them exist."""
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    column = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    return row, column, (row < rows) & (column < WIDTH)


@triton.jit
def _store(x, outputs, values, scales, rows, WIDTH: tl.constexpr, BLOCKS: tl.constexpr):
    row, column, inside = _place(rows, WIDTH, BLOCKS)
    if outputs is not None:
        tl.store(outputs + row * WIDTH + column, x, inside)
    if values is not None:
        block = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
        scale = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True) / FP8_MAX, LEAST_SCALE)
        tl.store(scales + block * tl.num_programs(0) + row, scale, block < WIDTH // BLOCK)
        tl.store(values + row * WIDTH + column, x * (1 / scale), column < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def quantise_blocks(inputs, values, scales, rows, WIDTH: tl.constexpr, BLOCKS: tl.constexpr):
    row, column, inside = _place(rows, WIDTH, BLOCKS)
    x = tl.load(inputs + row * WIDTH + column, inside, 0).to(tl.float32)
    _store(x, None, values, scales, rows, WIDTH, BLOCKS)


@triton.jit(do_not_specialize=["rows"])
def norm(
    inputs,
    weight,
    outputs,
    values,
    scales,
    rows,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    EPS: tl.constexpr,
    CENTRED: tl.constexpr,
):
    """A program takes a whole row."""
    row, column, inside = _place(rows, WIDTH, BLOCKS)
    x = tl.load(inputs + row * WIDTH + column, inside, 0).to(tl.float32)
    gain = tl.load(weight + column, inside, 0).to(tl.float32) + (1 if CENTRED else 0)
    x *= tl.rsqrt(tl.sum(tl.sum(x * x, 1), 0) / WIDTH + EPS) * gain
    _store(x, outputs, values, scales, rows, WIDTH, BLOCKS)


@triton.jit(do_not_specialize=["rows"])
def swiglu(
    gate_up, row_gates, outputs, values, scales, rows, WIDTH: tl.constexpr, BLOCKS: tl.constexpr
):
    row, column, inside = _place(rows, WIDTH, BLOCKS)
    gate = tl.load(gate_up + 2 * row * WIDTH + column, inside, 0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + column, inside, 0).to(tl.float32)
    x = gate * tl.sigmoid(gate) * up
    if row_gates is not None:
        x *= tl.sigmoid(tl.load(row_gates + row, row < rows, 0).to(tl.float32))
    _store(x, outputs, values, scales, rows, WIDTH, BLOCKS)


@triton.jit(do_not_specialize=["rows"])
def gate_heads(
    heads,
    gates,
    head_norm,
    outputs,
    values,
    scales,
    rows,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    EPS: tl.constexpr,
):
    """The strides are those of `gates`. With a `head_norm`, a head must be one block."""
    row, column, inside = _place(rows, WIDTH, BLOCKS)
    x = tl.load(heads + row * WIDTH + column, inside, 0).to(tl.float32)
    gates += row * ROW_STRIDE + column // HEAD_SIZE * HEAD_STRIDE + column % HEAD_SIZE
    gate = tl.load(gates, inside, 0).to(tl.float32)
    if head_norm is not None:
        gain = tl.load(head_norm + column % BLOCK).to(tl.float32)
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / BLOCK + EPS) * gain * gate
    _store(x * tl.sigmoid(gate), outputs, values, scales, rows, WIDTH, BLOCKS)
