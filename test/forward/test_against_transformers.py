import random
from dataclasses import replace

import pytest
import torch

from mk_runtime.decode.eager import EagerDecoder
from mk_runtime.decode.interface import Row
from mk_runtime.forward.attention import plain
from mk_runtime.forward.model import Forward
from mk_runtime.models.checkpoint import load_weights
from mk_runtime.models.config import read_spec
from mk_runtime.sampling.logprobs import score_tokens
from mk_runtime.sampling.params import Sampling
from support.checkpoints import (
    BLOCK_SIZES,
    FP8_IGNORES,
    block_fp8_checkpoints,
    fp8_checkpoints,
    reference_greedy,
    reference_logprobs,
    small_checkpoint,
)
from support.paged import PagedSequences, random_tokens
from support.real_models import download_smol

LENGTHS = [330, 1, 64, 129]
MODELS = {
    "north": lambda: small_checkpoint(),
    "softmax, untied, fused": lambda: small_checkpoint(
        expert_selection_fn="softmax", tie_word_embeddings=False, fused_experts=True
    ),
    "renormalised, sliding prefix, zero biases": lambda: small_checkpoint(
        norm_topk_prob=True,
        first_k_dense_replace=2,
        prefix_dense_sliding_window_pattern=2,
        sliding_window=64,
        attention_bias=True,
    ),
    "llama": lambda: small_checkpoint("llama"),
    "qwen3, yarn": lambda: small_checkpoint("qwen3"),
    "qwen3_moe": lambda: small_checkpoint("qwen3_moe"),
    "qwen3_moe, fused, every other layer, not renormalised": lambda: small_checkpoint(
        "qwen3_moe", fused_experts=True, decoder_sparse_step=2, norm_topk_prob=False
    ),
    "qwen3_5, tied": lambda: small_checkpoint("qwen3_5", tie_word_embeddings=True),
    "qwen3_5_moe, fused": lambda: small_checkpoint("qwen3_5_moe", fused_experts=True),
    "qwen3_5_moe_text": lambda: small_checkpoint("qwen3_5_moe_text"),
    "qwen3_5_text, yarn on half a head, a short convolution": lambda: small_checkpoint(
        "qwen3_5_text",
        linear_conv_kernel_dim=2,
        rope_parameters={
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 4.0,
            "original_max_position_embeddings": 128,
            "partial_rotary_factor": 0.5,
        },
    ),
}


def load(folder, lengths):
    spec = read_spec(folder)
    paged = PagedSequences(spec, lengths)
    return Forward(spec, load_weights(folder, spec, torch.float32, "cpu"), paged.pools), paged


def assert_matches_transformers(folder, chunk_size, reference=None):
    forward, paged = load(folder, LENGTHS)
    sequences = random_tokens(forward.spec, LENGTHS)
    expected = reference_logprobs(reference or folder, sequences)
    done = [0] * len(sequences)
    while done != LENGTHS:
        chunks = {
            index: paged.chunk(index, tokens[done[index] :][: chunk_size()], done[index])
            for index, tokens in enumerate(sequences)
            if done[index] < len(tokens)
        }
        found = forward.logits(forward.hidden(list(chunks.values()))).log_softmax(1)
        wanted = [expected[index][chunk.start : chunk.end] for index, chunk in chunks.items()]
        torch.testing.assert_close(found, torch.cat(wanted), atol=1e-3, rtol=0)
        for index, chunk in chunks.items():
            done[index] = chunk.end


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("sizes", [[1000], [1], [1, 2, 63, 64, 65]], ids=str)
def test_logprobs_whole_decoded_and_in_ragged_chunks(model, sizes):
    rng = random.Random(0)
    assert_matches_transformers(MODELS[model](), lambda: rng.choice(sizes))


@pytest.mark.parametrize("family", FP8_IGNORES)
def test_fp8_gives_the_logprobs_of_the_restored_weights(family):
    fp8, restored = fp8_checkpoints(family)
    assert_matches_transformers(fp8, lambda: 100, reference=restored)


@pytest.mark.parametrize("family", BLOCK_SIZES)
def test_block_scaled_fp8_gives_the_logprobs_of_the_restored_weights(family):
    fp8, restored = block_fp8_checkpoints(family)
    assert_matches_transformers(fp8, lambda: 100, reference=restored)


@pytest.mark.parametrize("size", [1, 150])
def test_attention_over_many_tiles(monkeypatch, size):
    monkeypatch.setattr(plain, "_TILE_QUERIES", 24)
    monkeypatch.setattr(plain, "_TILE_KEYS", 56)
    assert_matches_transformers(small_checkpoint(), lambda: size)


@pytest.mark.parametrize("model", MODELS)
def test_chunks_that_want_only_their_last_row_still_leave_all_their_kv(model):
    forward, paged = load(MODELS[model](), LENGTHS)
    sequences = random_tokens(forward.spec, LENGTHS)
    expected = reference_logprobs(MODELS[model](), sequences)
    # Each span is a sequence, a start, an end, and the first position that gives a row.
    for spans in (
        [(0, 0, 200, 199), (2, 0, 30, 0), (3, 0, 64, 63)],
        [(0, 200, 330, 200), (1, 0, 1, 0), (2, 30, 64, 63), (3, 64, 129, 128)],
    ):
        chunks = [
            replace(paged.chunk(i, sequences[i][start:end], start), only_last=first == end - 1)
            for i, start, end, first in spans
        ]
        found = forward.logits(forward.hidden(chunks)).log_softmax(1)
        wanted = torch.cat([expected[i][first:end] for i, _, end, first in spans])
        torch.testing.assert_close(found, wanted, atol=1e-3, rtol=0)


def test_prompt_logprobs():
    forward, paged = load(small_checkpoint(), LENGTHS)
    sequences = random_tokens(forward.spec, LENGTHS)
    tokens, expected = sequences[0], reference_logprobs(small_checkpoint(), sequences)[0]
    hidden = forward.hidden([paged.chunk(0, tokens, 0)])
    scored = score_tokens(forward.logits, hidden[:-1], tokens[1:], top_logprobs=3, token_ids=[7, 5])
    for next_token, each, row in zip(tokens[1:], scored, expected[:-1], strict=True):
        assert [token for token, _ in each.top] == row.topk(3).indices.tolist()
        wanted = zip([next_token, 7, 5], [each.logprob, *each.scores], strict=True)
        for token, logprob in [*wanted, *each.top]:
            assert logprob == pytest.approx(row[token].item(), abs=1e-3)


def assert_greedy_matches_transformers(folder, prompts, count):
    forward, paged = load(folder, [len(prompt) + count for prompt in prompts])
    forward.hidden([paged.chunk(index, prompt[:-1], 0) for index, prompt in enumerate(prompts)])
    decoder = EagerDecoder(forward)
    decoder.resume(
        [
            Row(prompt[-1], len(prompt) - 1, count, frozenset(), Sampling(), pages, state=state)
            for prompt, pages, state in zip(prompts, paged.tables, paged.states, strict=True)
        ]
    )
    replies = [[] for _ in prompts]
    while emitted := decoder.poll(0):
        for row, sampled in emitted:
            replies[row].append(sampled.token)
    assert replies == reference_greedy(folder, prompts, count)


@pytest.mark.parametrize("family", ["cohere2_moe", "qwen3_5_text"])
def test_greedy_decoding_across_pages_and_past_the_window(family):
    folder = small_checkpoint(family)
    assert_greedy_matches_transformers(folder, random_tokens(read_spec(folder), [2, 60, 140]), 80)


@pytest.mark.slow
def test_real_weights():
    from tokenizers import Tokenizer

    folder = download_smol()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = ["def fibonacci(n):", "The river runs past the mill, and on to the sea. " * 5]
    prompts = [tokenizer.encode(text).ids for text in texts]
    assert_greedy_matches_transformers(folder, prompts, 12)
