"""The hybrids' whole passes against plain PyTorch, at their real widths."""

from dataclasses import replace

import pytest
import torch

from forward.test_hopper_path import worst_row_error
from mk_runtime.forward.model import Forward, Routing, activation_bytes
from mk_runtime.models.config import spec_from_config, with_overrides
from mk_runtime.models.dummy import dummy_weights
from support.paged import BLOCK_SCHEME, PagedSequences, random_tokens, real_config

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")
# FlashInfer has no heads of 96, so those cases need not wait for its compiler.
HEAD_SIZES = [96, pytest.param(256, marks=pytest.mark.nvcc)]


def four_layers(name, fp8, head_size):
    sizes = {"num_hidden_layers": 4, "vocab_size": 1024, "head_dim": head_size}
    sizes |= {"num_key_value_heads": 4} if head_size == 96 else {}  # Whole blocks of rows
    config = with_overrides(real_config(name), sizes)
    spec = spec_from_config(config | {"quantization_config": BLOCK_SCHEME if fp8 else None})
    return spec, dummy_weights(spec, torch.bfloat16, CUDA)


@pytest.mark.parametrize("head_size", HEAD_SIZES)
@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
@pytest.mark.parametrize("name", ["qwen3.8-27b", "qwen3.6-35b-a3b"])
def test_prefill_snapshots_and_steps(name, fp8, head_size):
    (spec, weights), lengths = four_layers(name, fp8, head_size), [900, 70, 300]
    sequences, tolerance = random_tokens(spec, lengths), 0.15 if fp8 else 0.04
    both = [PagedSequences(spec, lengths, torch.bfloat16, CUDA) for _ in range(2)]
    fast, plain = (Forward(spec, weights, each.pools, plain=each is both[1]) for each in both)
    for paged in both:
        paged.states[0].saves, paged.states[2].saves = {64: 4, 704: 5}, {128: 6}
    starts, errors = [0, 0, 0], {}
    for ends in [800, 1, 64], [890, 60, 290], [891, 68, 293], [899, 69, 294], lengths:
        spans, is_step = [*enumerate(zip(sequences, starts, ends, strict=True))], starts[0] >= 890
        ours, theirs = (
            [replace(each.chunk(i, t[a:b], a), tentative=is_step) for i, (t, a, b) in spans]
            for each in both
        )
        routing, starts = Routing(), ends
        found = fast.hidden(ours, routing)
        expected = plain.hidden(theirs, Routing(forced=routing.chosen))
        errors[f"up to {ends}"] = worst_row_error(found, expected)
    found, expected = (each.pools.states.tensor[:, 0, 1:].flatten(0, 1) for each in both)
    errors["states and snapshots"] = worst_row_error(found, expected)
    print(f"worst rows' errors: {errors}")
    assert all(error < tolerance for error in errors.values())


@pytest.mark.parametrize("head_size", HEAD_SIZES)
def test_a_chunk_stays_within_its_memory_bound(head_size):
    spec, weights = four_layers("qwen3.8-27b", True, head_size)
    (tokens,) = random_tokens(spec, [8192])
    paged = PagedSequences(spec, [8192], torch.bfloat16, CUDA)
    paged.states[0].saves = {4096: 2}
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    forward = Forward(spec, weights, paged.pools)
    forward.warm_up()
    assert forward.hidden([paged.chunk(0, tokens, 0)]).isfinite().all()
    taken = torch.cuda.max_memory_reserved() - before
    assert taken <= activation_bytes(spec, torch.bfloat16, CUDA, 8192)
