"""The Triton kernels against plain PyTorch: on the GPU, and on a CPU in Triton's interpreter."""

import importlib
import math
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from forward.test_hopper_path import worst_row_error
from mk_runtime.cache.states import StatePool, Updates
from mk_runtime.forward.delta_net import plain as plain_delta_net
from mk_runtime.forward.delta_net.spans import Spans
from mk_runtime.forward.ops import plain_ops
from mk_runtime.forward.ops.activations import Activations
from mk_runtime.models.dummy import dummy_weights
from mk_runtime.models.quantization.compressed_tensors import FP8_ROWS
from mk_runtime.models.quantization.fp8_blocks import Fp8Blocks
from mk_runtime.models.quantization.fp8_rows import FP8
from mk_runtime.models.quantization.qwen_fp8 import FP8_BLOCKS
from mk_runtime.models.spec import Attention, DeltaNet, ExpertMlp, Rope
from mk_runtime.models.weights import DeltaNetWeights, Matrix
from support.paged import north_spec

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE, DTYPE = ("cpu", torch.float32) if INTERPRETED else ("cuda", torch.bfloat16)
runs_triton = (lambda test: test) if INTERPRETED else pytest.mark.gpu
ROUNDING_READER = Matrix(None, format=replace(FP8_BLOCKS, quantises_inputs=True))


@pytest.fixture
def fused_ops():
    torch.manual_seed(0)
    return importlib.import_module("mk_runtime.forward.ops.fused_ops")


def randn(*shape):
    return torch.randn(shape, dtype=DTYPE, device=DEVICE)


def assert_close(found, expected):
    tolerance = 1e-5 if INTERPRETED else 3e-2
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.slow
def test_in_the_interpreter():
    # Triton reads the variable as it is imported, so this takes a new process.
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "not interpreter"]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@runs_triton
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "pairing"),
    [(32, 4, 128, "adjacent"), (32, 4, 128, None), (9, 3, 64, "halves"), (2, 2, 80, "halves")],
)
@pytest.mark.parametrize(("normed", "share"), [(False, 1), (True, 1), (True, 0.25)])
def test_rotate_and_store(fused_ops, heads, kv_heads, size, pairing, normed, share):
    rope, gated = pairing and Rope((), pairing), share < 1
    mixer = Attention(heads, kv_heads, size, rope, qk_norm_eps=1e-6, gated=gated)
    slots = torch.tensor([64, 127, 255, 130, 0], device=DEVICE)
    qkv = randn(5, sum(mixer.projections))
    cos_sin = randn(5, 2, int(share * size) // 2).float() if pairing else None
    qk_norm = randn(2, size) / 2 if normed else None
    expected_cache = randn(2, 4, kv_heads, 64, size)
    cache = expected_cache.clone()
    expected = plain_ops.rotate_and_store(
        mixer, qkv, qk_norm, cos_sin, None, slots, *expected_cache
    )
    assert_close(
        fused_ops.rotate_and_store(mixer, qkv, qk_norm, cos_sin, None, slots, *cache), expected
    )
    assert_close(cache, expected_cache)


@pytest.mark.gpu  # Triton's interpreter loses the carry when it rounds to FP8.
@pytest.mark.parametrize("scales", [None, [0.5, 0.01]])
def test_an_fp8_cache_is_rounded_and_saturated(fused_ops, scales):
    mixer, slots = Attention(8, 2, 128, None), torch.tensor([64, 127, 0], device=DEVICE)
    qkv, scales = 3 * randn(3, 12 * 128), scales and torch.tensor(scales, device=DEVICE)
    qkv[1, 1030::128], qkv[2, 1031::128] = torch.inf, -1e6
    found, expected = (torch.zeros(2, 2, 2, 64, 128, device=DEVICE).to(FP8) for _ in range(2))
    plain_ops.rotate_and_store(mixer, qkv, None, None, scales, slots, *expected)
    fused_ops.rotate_and_store(mixer, qkv, None, None, scales, slots, *found)
    assert (found.float().min(), found.float().max()) == (-448, 448)
    torch.testing.assert_close(found.float(), expected.float(), atol=2**-9, rtol=0.13)
    assert (found.float() != expected.float()).sum() < 20  # Triton's division is approximate.


@runs_triton
@pytest.mark.parametrize(("heads", "kv_heads", "splits"), [(32, 4, 3), (9, 3, 1)])
def test_merge_splits(heads, kv_heads, splits):
    from mk_runtime.forward.attention.kernels import merge_splits

    scores = 3 * torch.randn(1 + splits, 5, heads, 7, device=DEVICE)
    values = torch.randn(1 + splits, 7, 64, device=DEVICE)
    expected = scores.permute(1, 2, 0, 3).flatten(2).softmax(2) @ values.flatten(0, 1)
    parts, lse = (scores.softmax(3) @ values[:, None]).to(DTYPE), scores.logsumexp(3) / math.log(2)
    stacked = [
        x[1:].unflatten(2, (kv_heads, -1)).transpose(2, 3).contiguous() for x in (parts, lse)
    ]
    merge_splits[5, -(-heads // 8)](parts[0], lse[0], *stacked, splits, heads, kv_heads, 64, 8)
    assert_close(parts[0], expected.to(DTYPE))


@runs_triton
@pytest.mark.parametrize("width", [768, 1544])
def test_swiglu(fused_ops, width):
    """Later launches reuse the first one's kernel, unless the alignment differs."""
    for rows, offset in (3, 0), (5, 0), (3, 1), (1, 1):
        gate_up = randn(offset + rows * 2 * width)[offset:].view(rows, -1)
        assert_close(fused_ops.swiglu(gate_up), plain_ops.swiglu(gate_up))


def assert_rounded(rounded, expected):
    values, scales, rows = rounded
    assert rows == len(expected) and len(values) % 4 == 0 and not values[rows:].float().any()
    blocks = expected.float().view(rows, -1, 128)
    torch.testing.assert_close(scales.T[:rows], blocks.abs().amax(2) / 448, atol=0, rtol=0.02)
    restored = (values.float().view(len(values), -1, 128) * scales.T[..., None])[:rows]
    # Triton's interpreter loses the carry when it rounds to FP8, which halves a few values.
    assert ((restored - blocks).abs() <= blocks.abs() / 13).float().mean() > 0.9


@runs_triton
@pytest.mark.parametrize(("width", "centred"), [(1536, True), (200, False)])
def test_norm(fused_ops, width, centred):
    arguments = replace(north_spec(1), centred_norms=centred), 5 * randn(5, width), randn(width) / 4
    expected = plain_ops.norm(*arguments).rows
    assert_close(fused_ops.norm(*arguments), (expected, None))
    if width % 128 == 0:
        rows, rounded = fused_ops.norm(*arguments, ROUNDING_READER)
        assert_close(rows, expected)
        assert_rounded(rounded, expected)


@runs_triton
def test_swiglu_with_a_gate_for_each_row(fused_ops):
    gate_up, gates = randn(5, 2 * 1536), randn(5, 1)
    expected = plain_ops.swiglu(gate_up, None, gates)
    assert_close(fused_ops.swiglu(gate_up, None, gates), expected)
    assert_rounded(fused_ops.swiglu(gate_up, ROUNDING_READER, gates), expected)


@runs_triton
@pytest.mark.parametrize(("size", "normed"), [(256, False), (96, False), (128, True)])
def test_gate_heads(fused_ops, size, normed):
    gates, head_norm = randn(5, 30, size)[:, 1:24:2], randn(size) if normed else None
    arguments = randn(5, 12, size), gates, head_norm, 1e-6
    expected = plain_ops.gate_heads(*arguments)
    assert_close(fused_ops.gate_heads(*arguments), expected)
    assert_rounded(fused_ops.gate_heads(*arguments, ROUNDING_READER), expected)


@runs_triton
@pytest.mark.parametrize(
    "mlp", [ExpertMlp(8, 128, 8, "sigmoid", False), ExpertMlp(8, 12, 3, "softmax", True)], ids=str
)
def test_choose_experts(fused_ops, mlp):
    def weights(ops):
        chosen, scores = ops.choose_experts(mlp, logits)
        return torch.zeros_like(logits).scatter(1, chosen.long(), scores)

    logits = torch.randn(5, mlp.experts, device=DEVICE)
    torch.testing.assert_close(weights(fused_ops), weights(plain_ops))

    logits[0], logits[1], logits[2], logits[3, ::2] = torch.nan, -torch.inf, 0, torch.nan
    for chosen in fused_ops.choose_experts(mlp, logits)[0].tolist():
        assert len(set(chosen) & set(range(mlp.experts))) == mlp.top_k


@runs_triton
@pytest.mark.parametrize(
    ("tokens", "top_k", "hidden", "width", "fp8"),
    [
        (1, 1, 64, 40, None),
        (3, 8, 1032, 40, None),
        (50, 3, 64, 136, None),
        (330, 3, 64, 64, None),
        (70, 3, 272, 144, "weights"),
        (128, 3, 272, 144, "activations"),
        (129, 3, 272, 144, "activations"),
        (70, 3, 384, 256, "blocks"),
        (1, 3, 384, 256, "blocks and activations"),
        (150, 3, 384, 256, "blocks and activations"),
    ],
)
def test_add_experts(fused_ops, monkeypatch, tokens, top_k, hidden, width, fp8):
    quantises = fp8 == "blocks and activations" or (fp8 == "activations" and tokens > 128)
    if INTERPRETED and quantises:
        pytest.skip("Triton's interpreter loses the carry when it rounds to FP8")
    monkeypatch.setattr("mk_runtime.forward.ops.fused_experts._TOKEN_BLOCK", 64)
    spec = north_spec(2, hidden_size=hidden, intermediate_size=width, num_experts=12, vocab_size=8)
    if fp8:
        format = replace(FP8_ROWS, quantises_inputs=fp8 == "activations")
        formats = dict.fromkeys(["gate_up", "down"], FP8_BLOCKS if "blocks" in fp8 else format)
        spec = replace(spec, layers=[replace(each, formats=formats) for each in spec.layers])
    weights = dummy_weights(spec, DTYPE, DEVICE)
    layer = weights.layers[1]
    layer.down.store(randn(*layer.down.shape) * randn(12, hidden, 1) * 0.3 / width**0.5)
    liking = torch.rand(tokens, 12, device=DEVICE)
    liking[:, 3], liking[:, 4] = 1, 0  # One expert gets every token, and one gets none.
    scores, chosen = liking.topk(top_k)
    normed, expected = Activations(randn(tokens, hidden)), randn(tokens, hidden)
    before, residual = expected.clone(), expected.clone()
    plain_ops.add_experts(expected, normed, layer, chosen.int(), scores)
    layer = fused_ops.prepared(weights).layers[1] if quantises else layer
    fused_ops.add_experts(residual, normed, layer, chosen.int(), scores)
    if quantises:  # Three bits of mantissa, twice over.
        assert 0.01 < (residual - expected).norm() / (expected - before).norm() < 0.08
    else:
        assert_close(residual, expected)


@runs_triton
@pytest.mark.parametrize("rows", [1, 4, 7])
def test_quantise_blocks(fused_ops, rows):
    from mk_runtime.forward.ops.block_products import quantise_blocks

    inputs = (randn(rows, 8, 128) * randn(rows, 8, 1).exp()).flatten(1)
    assert_rounded(quantise_blocks(inputs), inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 7, 850])
@pytest.mark.parametrize("shape", [(384, 512), (1024, 5120)], ids=str)
def test_products_with_block_scales(fused_ops, rows, shape):
    from mk_runtime.forward.ops.block_products import NativeFp8Blocks

    plain = Fp8Blocks.empty(shape, FP8_BLOCKS, device=DEVICE)
    plain.store(randn(*shape))
    plain.scales.mul_(torch.rand_like(plain.scales))
    inputs = randn(rows, shape[1])
    found = NativeFp8Blocks(plain.values, plain.scales, plain.format).linear(inputs)
    expected = inputs.float() @ plain.dequantised().T
    assert (found - expected).norm() / expected.norm() < 0.04


def ragged_spans():
    """Spans shorter than a tail or of several blocks, with snapshots within them and at an end."""
    return Spans.of([150, 1, 2, 64], [2, 3, 1, 4], {1: 5, 66: 6, 217: 7}, DEVICE)


@runs_triton
@pytest.mark.parametrize(("channels", "width"), [(200, 4), (64, 2)])
def test_convolve(fused_ops, channels, width):
    from mk_runtime.forward.delta_net.fused import convolve

    spans, inputs = ragged_spans(), randn(217, channels + 24)[:, :channels]
    arguments = inputs, randn(channels, 1, width), randn(4, width - 1, channels)
    expected_pool = randn(9, 2, width - 1, channels).float()
    pool = expected_pool.clone()
    expected = plain_delta_net.convolve(*arguments, expected_pool[:, 1], spans)
    assert_close(convolve(*arguments, pool[:, 1], spans), expected)
    assert_close(convolve(*arguments, None, spans), expected)
    assert pool.equal(expected_pool)


@runs_triton
def test_decays_and_betas(fused_ops):
    from mk_runtime.forward.delta_net.fused import decays_and_betas

    weights = DeltaNetWeights(None, None, *randn(2, 48).float(), None)
    projected = 12 * randn(23, 96)
    expected = plain_delta_net.decays_and_betas(projected, weights)
    torch.testing.assert_close(decays_and_betas(projected, weights), expected, atol=0, rtol=1e-3)


@runs_triton
@pytest.mark.parametrize(("shared", "decay"), [(0, 0.01), (0, 30), (8, 0.01)])
def test_the_scan_of_the_delta_rule(fused_ops, shared, decay):
    """Keys that are nearly the same, with little decay, are the hardest to solve for."""
    from mk_runtime.forward.delta_net import fused

    mixer, spans = DeltaNet(2, 4, 128, 128, 4), ragged_spans()
    expected_pool, pool = (StatePool(mixer, layers=2, slots=9, device=DEVICE) for _ in range(2))
    pool.tensor.copy_(expected_pool.tensor.normal_())
    qkv = randn(217, mixer.channels) + shared * randn(mixer.channels)
    rule = qkv, -decay * randn(217, 4).float().abs(), (1 + 2 * randn(217, 4).float()).sigmoid()
    expected = plain_delta_net.scan(mixer, *rule, expected_pool.matrices[1], spans)
    found = fused.scan(mixer, *rule, pool.matrices[1], spans)
    tolerance = 3e-3 if INTERPRETED else 2e-2
    assert worst_row_error(found, expected) < tolerance
    states = (each.tensor.flatten(0, 2) for each in (pool, expected_pool))
    assert worst_row_error(*states) < tolerance


@runs_triton
def test_a_step_of_the_delta_rule(fused_ops):
    from mk_runtime.forward.delta_net import fused

    mixer, spans = DeltaNet(1, 2, 128, 128, 4), Spans.of([3, 1, 2], [2, 3, 1], {}, DEVICE)
    pool = StatePool(mixer, layers=2, slots=4, device=DEVICE)
    before = pool.tensor.normal_().clone()
    rule = randn(6, mixer.channels), -randn(6, 2).float().abs(), randn(6, 2).float().sigmoid()

    def results(ops):
        updates = Updates(*(each[1] for each in pool.new_updates(6)))
        return ops.step(mixer, *rule, pool.matrices[1], spans, updates), *updates[1:]

    assert_close(results(fused), results(plain_delta_net))
    assert pool.tensor.equal(before)
