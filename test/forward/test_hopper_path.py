"""FlashInfer and the Triton kernels against plain PyTorch, at North's widths."""

import sys
from dataclasses import replace
from itertools import product

import pytest
import torch

from mk_runtime.cache.states import SequenceState
from mk_runtime.forward.attention.choice import best_splits, faster_backend
from mk_runtime.forward.attention.paged import FlashAttention
from mk_runtime.forward.attention.plain import PlainAttention
from mk_runtime.forward.model import Chunk, Forward, Routing, activation_bytes
from mk_runtime.models.config import spec_from_config, with_overrides
from mk_runtime.models.dummy import dummy_weights
from mk_runtime.models.quantization.compressed_tensors import quantised_on_load
from mk_runtime.models.quantization.fp8_rows import FP8
from mk_runtime.sampling.logprobs import score_tokens
from support.kernel_rig import OTHERS
from support.paged import BLOCK_SCHEME, PagedSequences, north_spec, random_tokens, real_config

SPEC = north_spec(5)
CUDA = torch.device("cuda")
RAGGED = [(0, 1), (63, 2), (4095, 1), (4159, 1), (5000, 700), (0, 4500)]


@pytest.fixture(scope="module")
def weights():
    return dummy_weights(SPEC, torch.bfloat16, CUDA)


def worst_row_error(found, expected):
    found, expected = found.float().flatten(1), expected.float().flatten(1)
    return ((found - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


@pytest.mark.parametrize(
    ("new", "cached", "window", "measured_faster"),
    [
        (8192, 0, None, "fa3"),
        (8192, 0, 4096, "fa3"),
        (850, 120_000, None, "fa3"),
        (850, 120_000, 4096, "fa3"),
        (200, 120_000, None, "fa2"),
        (64, 120_000, None, "fa2"),
    ],
)
def test_the_choice_of_backend_agrees_with_an_h100(new, cached, window, measured_faster):
    chunk = Chunk([0] * new, cached, [[], []])
    assert faster_backend([chunk], window, heads=32, sms=132) == measured_faster


@pytest.mark.parametrize(("new", "measured_fastest"), [(200, 5), (850, 3), (4096, 1)])
def test_the_number_of_splits_agrees_with_an_h100(new, measured_fastest):
    assert best_splits(new, SPEC.layers[0].mixer, sms=132) == measured_fastest


@pytest.mark.gpu
@pytest.mark.nvcc
@pytest.mark.parametrize("window", [None, 100, 4096])
@pytest.mark.parametrize(
    ("backend", "spans"),
    [
        *product(["fa2", "fa3"], [[(9000, 1)], [(4150, 40)], RAGGED]),
        *product(["gathered"], [[(9000, 1)], [(4150, 42)], [(5000, 700)], [(0, 4480)]]),
        (None, [(120_000, 850)]),
        (None, [(20_000, 200), (0, 70), (17_001, 3)]),
        (None, [(16_384, 4100)]),
        (None, [(150_000, 850)]),  # Too long to be gathered.
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
def test_attention(backend, window, spans, dtype):
    if (backend, dtype) == ("fa3", FP8):
        backend = None  # It cannot read FP8 pages, and must not be chosen.
    torch.manual_seed(0)
    spec, sliding = north_spec(2, sliding_window=window or 4096), window is not None
    paged = PagedSequences(spec, [start + new for start, new in spans], dtype, CUDA)
    chunks = [paged.chunk(index, [0] * new, start) for index, (start, new) in enumerate(spans)]
    keys, values = paged.pools.layer(int(sliding))
    for cache in (keys, values):
        cache[1:] = torch.randn_like(cache[1:], dtype=torch.bfloat16)
        for chunk in chunks:
            cache[chunk.pages[sliding][-1], :, (chunk.end - 1) % 64 + 1 :] = torch.nan
    queries = 2 * torch.randn(sum(new for _, new in spans), 32, 128, device=CUDA).bfloat16()
    flash = FlashAttention(paged.pools.groups[sliding], int(sliding), CUDA)
    plain = PlainAttention(paged.pools.groups[sliding], int(sliding), CUDA)
    flash.plan(chunks, backend)
    plain.plan(chunks)
    assert worst_row_error(flash(queries, keys, values), plain(queries, keys, values)) < 0.01


@pytest.mark.gpu
@pytest.mark.nvcc
@pytest.mark.parametrize("name", ["qwen3.8-27b", "qwen3.6-35b-a3b"])
@pytest.mark.parametrize(("start", "new"), [(120_000, 850), (3000, 1500)])
def test_gathered_attention_with_heads_of_256(name, start, new):
    torch.manual_seed(0)
    spec = spec_from_config(with_overrides(real_config(name), {"num_hidden_layers": 4}))
    paged = PagedSequences(spec, [start + new], torch.bfloat16, CUDA)
    keys, values = (each.normal_() for each in paged.pools.layer(3))
    queries = 2 * torch.randn(new, spec.attention.query_heads, 256, device=CUDA).bfloat16()

    def attend(backend):
        attention = backend(paged.pools.groups[0], 0, CUDA)
        attention.plan([paged.chunk(0, [0] * new, start)])
        return attention(queries, keys, values)

    assert worst_row_error(attend(FlashAttention), attend(PlainAttention)) < 0.01


@pytest.mark.gpu
@pytest.mark.nvcc
def test_whole_passes_under_equal_routing(weights):
    lengths = [4400, 70, 300]
    sequences = random_tokens(SPEC, lengths)
    paged, plain_paged = (PagedSequences(SPEC, lengths, torch.bfloat16, CUDA) for _ in range(2))
    fast = Forward(SPEC, weights, paged.pools)
    plain = Forward(SPEC, weights, plain_paged.pools, plain=True)
    fast.warm_up()
    starts = [0, 0, 0]
    for ends in ([4300, 1, 64], [4399, 69, 299], lengths):
        spans = enumerate(zip(sequences, starts, ends, strict=True))
        chunks = [paged.chunk(i, tokens[start:end], start) for i, (tokens, start, end) in spans]
        routing, starts = Routing(), ends
        found = fast.hidden(chunks, routing)
        assert found.equal(fast.hidden(chunks))
        expected = plain.hidden(chunks, Routing(forced=routing.chosen))
        assert worst_row_error(found, expected) < 0.04
        last_rows = torch.tensor([len(chunk.tokens) for chunk in chunks]).cumsum(0) - 1
        forced = routing.chosen | {4: routing.chosen[4][last_rows]}
        last = fast.hidden([replace(chunk, only_last=True) for chunk in chunks], Routing(forced))
        assert worst_row_error(last, expected[last_rows]) < 0.04
        exact_logits = found[:4].float() @ weights.head.float().T
        assert worst_row_error(fast.logits(found[:4]), exact_logits) < 1e-3


@pytest.mark.gpu
@pytest.mark.nvcc
@pytest.mark.parametrize("name", OTHERS)
def test_the_other_families_and_fp8(name):
    spec, lengths = spec_from_config(OTHERS[name]), [700, 1, 70]
    own = dummy_weights(spec, torch.bfloat16, CUDA)
    paged = PagedSequences(spec, lengths, torch.bfloat16, CUDA)
    chunks = [paged.chunk(i, tokens, 0) for i, tokens in enumerate(random_tokens(spec, lengths))]
    routing = Routing()
    found = Forward(spec, own, paged.pools).hidden(chunks, routing)
    plain = Forward(spec, own, paged.pools, plain=True)
    error = worst_row_error(found, plain.hidden(chunks, Routing(forced=routing.chosen)))
    print(f"worst row's error: {error:.4f}")
    # Only the fused experts round their inputs to FP8, which keeps three bits of mantissa.
    assert error < (0.15 if spec.quantization else 0.04)


@pytest.mark.gpu
@pytest.mark.nvcc
def test_a_pass_does_not_wait_for_the_gpu(weights):
    paged = PagedSequences(SPEC, [300], torch.bfloat16, CUDA)
    forward = Forward(SPEC, weights, paged.pools)
    forward.warm_up()
    torch.cuda.set_sync_debug_mode("error")
    try:
        hidden = forward.hidden([replace(paged.chunk(0, range(300), 0), only_last=True)])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert hidden.isfinite().all()


@pytest.mark.gpu
@pytest.mark.nvcc
@pytest.mark.parametrize("model", ["North", "North in FP8", "qwen3.8-27b", "qwen3.6-35b-a3b"])
def test_nothing_compiles_after_the_warm_up(model, monkeypatch):
    import triton

    from mk_runtime.forward.ops import triton_launch

    monkeypatch.setattr(triton_launch, "_compiled", {})
    for name, module in [*sys.modules.items()]:
        for kernel in vars(module).values() if name.startswith("mk_runtime.forward.") else ():
            if isinstance(kernel, triton.JITFunction):
                kernel.device_caches.clear()
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **job: compiled.append(job))
    fp8 = model == "North in FP8"
    spec = quantised_on_load(north_spec(3)) if fp8 else north_spec(3)
    if model.startswith("qwen"):
        config = with_overrides(real_config(model), {"num_hidden_layers": 8, "vocab_size": 1024})
        spec = spec_from_config(config | {"quantization_config": BLOCK_SCHEME})
    paged = PagedSequences(spec, [20_000], FP8 if fp8 else torch.bfloat16, CUDA)
    forward = Forward(spec, dummy_weights(spec, torch.bfloat16, CUDA), paged.pools)
    forward.warm_up(2000)
    assert compiled
    compiled.clear()
    for tokens, start, only_last in product((1, 7, 16, 333, 2000), (0, 17_003), (False, True)):
        state = SequenceState(1, start, saves={start + 5: 2})
        chunk = paged.chunk(0, [0] * tokens, start)
        forward.hidden([replace(chunk, only_last=only_last, state=state)])
    assert not compiled


@pytest.mark.gpu
@pytest.mark.nvcc
def test_a_chunk_stays_within_its_memory_bound(weights):
    (tokens,) = random_tokens(SPEC, [8192])
    paged = PagedSequences(SPEC, [8192], torch.bfloat16, CUDA)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    forward = Forward(SPEC, weights, paged.pools)
    forward.warm_up(8192)
    hidden = forward.hidden([paged.chunk(0, tokens, 0)])
    score_tokens(forward.logits, hidden[:299], tokens[1:300], 32)
    taken = torch.cuda.max_memory_reserved() - before
    assert taken <= activation_bytes(SPEC, torch.bfloat16, CUDA, 8192)
