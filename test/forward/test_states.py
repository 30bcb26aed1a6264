"""Recurrent states against transformers: with drafts, in repeated steps and from snapshots."""

import random
from dataclasses import replace

import pytest
import torch

from forward.test_against_transformers import LENGTHS, load
from mk_runtime.cache.states import SequenceState
from support.checkpoints import reference_logprobs, small_checkpoint
from support.paged import random_tokens


@pytest.fixture
def model():
    folder = small_checkpoint("qwen3_5_moe_text")
    forward, paged = load(folder, LENGTHS)
    sequences = random_tokens(forward.spec, LENGTHS)
    return forward, paged, sequences, reference_logprobs(folder, sequences)


def assert_close(logits, expected):
    torch.testing.assert_close(logits.log_softmax(1), expected, atol=1e-3, rtol=0)


def test_rejected_drafts_and_repeated_steps_leave_no_trace(model):
    forward, paged, sequences, expected = model
    pick, done = random.Random(0), {0: 0, 2: 0, 3: 0}
    while done:
        chunks, right = {}, {}
        for index, start in done.items():
            tokens = sequences[index][start : start + pick.randint(1, 8)]
            right[index] = pick.randint(1, len(tokens))
            tokens[right[index] :] = [(token + 1) % 512 for token in tokens[right[index] :]]
            chunks[index] = replace(paged.chunk(index, tokens, start), tentative=True)
        parts = forward.all_logits([*chunks.values()]).split(
            [len(c.tokens) for c in chunks.values()]
        )
        for (index, chunk), logits in zip(chunks.items(), parts, strict=True):
            assert_close(logits[: right[index]], expected[index][chunk.start :][: right[index]])
            done[index] += pick.choice([0, right[index], right[index]])
            if done[index] == LENGTHS[index]:
                del done[index]


def test_a_pass_leaves_snapshots_from_which_others_go_on(model):
    forward, paged, sequences, expected = model
    paged.states[0].saves, paged.states[3].saves = {1: 5, 128: 6, 200: 7}, {64: 8}
    ends = {0: 200, 2: 64, 3: 129}
    found = forward.all_logits([paged.chunk(i, sequences[i][:end], 0) for i, end in ends.items()])
    assert_close(found, torch.cat([expected[i][:end] for i, end in ends.items()]))
    for index in (0, 3):
        for start, slot in paged.states[index].saves.items():
            chunk = paged.chunk(index, sequences[index][start:], start)
            found = forward.all_logits([replace(chunk, state=SequenceState(slot, start))])
            assert_close(found, expected[index][start:])


def test_decoding_leaves_a_snapshot_at_its_last_page_edge(model):
    forward, paged, (tokens, *_), (expected, *_) = model
    state = paged.states[0]
    forward.hidden([paged.chunk(0, tokens[:60], 0)])
    state.edge_slot = 5
    for start in range(60, 150, 7):
        forward.hidden([replace(paged.chunk(0, tokens[start : start + 7], start), tentative=True)])
    assert state.edge == 128
    chunk = replace(paged.chunk(0, tokens[128:], 128), state=SequenceState(5, 128))
    assert_close(forward.all_logits([chunk]), expected[128:])


@pytest.mark.parametrize("start", [9, 11])
def test_a_chunk_that_does_not_follow_its_state_is_refused(model, start):
    forward, paged, *_ = model
    forward.hidden([paged.chunk(0, [1] * 10, 0)])
    with pytest.raises(ValueError, match=f"at position 10 cannot go on from {start}"):
        forward.hidden([paged.chunk(0, [1], start)])
    with pytest.raises(ValueError, match="need chunks with states"):
        forward.hidden([replace(paged.chunk(0, [1], 10), state=None)])
