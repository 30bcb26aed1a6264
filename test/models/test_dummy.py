import random

import pytest
import torch

from mk_runtime.forward.model import Forward, Routing
from mk_runtime.models.dummy import dummy_weights
from mk_runtime.models.loader.memory import weight_bytes
from support.paged import PagedSequences, all_tensors, north_spec, random_tokens

# North's depth and experts, at a width that a CPU can run.
SPEC = north_spec(
    hidden_size=256,
    intermediate_size=16,
    prefix_dense_intermediate_size=128,
    vocab_size=4096,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=32,
)
ROWS, CONTEXT, STEPS = 16, 96, 4


@pytest.fixture(scope="module")
def weights():
    return dummy_weights(SPEC, torch.float32, "cpu")


def test_north_has_its_published_size():
    assert weight_bytes(north_spec(), torch.bfloat16) / 2**30 == pytest.approx(56.8, abs=0.05)


def test_the_seed_decides_every_tensor():
    spec = north_spec(
        2, hidden_size=32, intermediate_size=8, vocab_size=64, tie_word_embeddings=False
    )
    tensors = (all_tensors(dummy_weights(spec, torch.bfloat16, "cpu", seed)) for seed in (0, 0, 1))
    for first, again, other in zip(*tensors, strict=True):
        assert first.equal(again) and not first.equal(other)


@pytest.mark.parametrize("cache", ["prefilled", "random"])
def test_rows_spread_over_the_experts_and_do_not_repeat(weights, cache):
    paged = PagedSequences(SPEC, [CONTEXT + STEPS] * ROWS)
    forward = Forward(SPEC, weights, paged.pools)
    if cache == "random":
        torch.manual_seed(0)
        for pool in paged.pools.tensors:
            pool.normal_()
    else:
        # As in text, a few tokens are common to every row.
        rng, zipf = random.Random(0), [1 / (rank + 1) for rank in range(SPEC.vocab_size)]
        prompts = [rng.choices(range(SPEC.vocab_size), zipf, k=CONTEXT) for _ in range(ROWS)]
        forward.hidden([paged.chunk(row, prompt, 0) for row, prompt in enumerate(prompts)])

    (tokens,), seen, distinct = random_tokens(SPEC, [ROWS]), set(), []
    for position in range(CONTEXT, CONTEXT + STEPS):
        routing = Routing()
        chunks = [paged.chunk(row, [token], position) for row, token in enumerate(tokens)]
        logits = forward.all_logits(chunks, routing)
        assert 1 < logits.std() < 5
        tokens = logits.argmax(1).tolist()
        seen.update(tokens)
        distinct += [len(chosen.unique()) for chosen in routing.chosen.values()]
    assert sum(distinct) / len(distinct) == pytest.approx(128 * (1 - (15 / 16) ** ROWS), rel=0.05)
    assert len(seen) > 0.9 * ROWS * STEPS


def test_a_long_context_matters_to_the_logits(weights):
    torch.manual_seed(0)
    paged = PagedSequences(SPEC, [4001] * 2)
    for pool in paged.pools.tensors:
        pool.normal_()
    chunks = [paged.chunk(row, [5], 4000) for row in range(2)]
    one, other = Forward(SPEC, weights, paged.pools).all_logits(chunks)
    assert (one - other).norm() > 0.3 * one.norm()
