"""The Triton kernels against plain PyTorch: on the GPU, and on a CPU in Triton's interpreter."""

import importlib
import math
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from mk_runtime.cache.states import StatePool, Updates
from mk_runtime.forward.delta_net import plain as plain_delta_net
from mk_runtime.forward.delta_net.spans import Spans
from mk_runtime.forward.ops import plain_ops
from mk_runtime.models.dummy import dummy_weights
from mk_runtime.models.quantization.compressed_tensors import FP8_ROWS
from mk_runtime.models.quantization.fp8_blocks import Fp8Blocks
from mk_runtime.models.quantization.fp8_rows import FP8
from mk_runtime.models.quantization.qwen_fp8 import FP8_BLOCKS
from mk_runtime.models.spec import Attention, DeltaNet, ExpertMlp, Rope
from support.paged import north_spec

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE, DTYPE = ("cpu", torch.float32) if INTERPRETED else ("cuda", torch.bfloat16)
runs_triton = (lambda test: test) if INTERPRETED else pytest.mark.gpu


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
    mixer = Attention(heads, kv_heads, size, pairing and Rope((), pairing), qk_norm_eps=1e-6)
    slots = torch.tensor([64, 127, 255, 130, 0], device=DEVICE)
    qkv = randn(5, (heads + 2 * kv_heads) * size)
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
    ],
)
def test_add_experts(fused_ops, monkeypatch, tokens, top_k, hidden, width, fp8):
    quantises = fp8 == "activations" and tokens > 128
    if INTERPRETED and quantises:
        pytest.skip("Triton's interpreter loses the carry when it rounds to FP8")
    monkeypatch.setattr(fused_ops, "_TOKEN_BLOCK", 64)
    spec = north_spec(2, hidden_size=hidden, intermediate_size=width, num_experts=12, vocab_size=8)
    if fp8:
        format = replace(FP8_ROWS, quantises_inputs=fp8 == "activations")
        formats = dict.fromkeys(["gate_up", "down"], FP8_BLOCKS if fp8 == "blocks" else format)
        spec = replace(spec, layers=[replace(each, formats=formats) for each in spec.layers])
    layer = dummy_weights(spec, DTYPE, DEVICE).layers[1]
    layer.down.store(randn(*layer.down.shape) * randn(12, hidden, 1) * 0.3 / width**0.5)
    liking = torch.rand(tokens, 12, device=DEVICE)
    liking[:, 3], liking[:, 4] = 1, 0  # One expert gets every token, and one gets none.
    scores, chosen = liking.topk(top_k)
    normed, expected = randn(tokens, hidden), randn(tokens, hidden)
    before, residual = expected.clone(), expected.clone()
    plain_ops.add_experts(expected, normed, layer, chosen.int(), scores)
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
    values, scales = quantise_blocks(inputs)
    assert len(values) % 4 == 0 and not values[rows:].float().any()
    peaks = inputs.view(rows, 8, 128).abs().amax(2).float()
    torch.testing.assert_close(scales.T[:rows], peaks / 448)
    restored = (values.float().view(-1, 8, 128) * scales.T[..., None])[:rows].flatten(1)
    # Triton's interpreter loses the carry when it rounds to FP8, which halves a few values.
    assert ((restored - inputs).abs() <= inputs.abs() / 15).float().mean() > 0.9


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


@runs_triton
@pytest.mark.parametrize(("channels", "width"), [(1100, 4), (64, 2)])
def test_convolve(fused_ops, channels, width):
    from mk_runtime.forward.delta_net.fused import convolve

    windows = torch.tensor([0, 1, 2, 6, 7], device=DEVICE)
    arguments = randn(7 + width, channels), windows, randn(channels, 1, width)
    assert_close(convolve(*arguments), plain_delta_net.convolve(*arguments))


@runs_triton
def test_a_step_of_the_delta_rule(fused_ops):
    from mk_runtime.forward.delta_net import fused

    mixer, spans = DeltaNet(1, 2, 128, 128, 4), Spans.of([3, 1, 2], [2, 3, 1], DEVICE)
    pool = StatePool(mixer, layers=2, slots=4, device=DEVICE)
    before = pool.tensor.normal_().clone()
    rule = randn(6, mixer.channels), -randn(6, 2).float().abs(), randn(6, 2).float().sigmoid()

    def results(ops):
        updates = Updates(*(each[1] for each in pool.new_updates(6)))
        return ops.step(mixer, *rule, pool.matrices[1], spans, updates), *updates[1:]

    assert_close(results(fused), results(plain_delta_net))
    assert pool.tensor.equal(before)
