"""The logits processors and scores: PyTorch against transformers, then the GPU."""

import math
from array import array
from collections import Counter
from dataclasses import replace
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import generation

from decode.driving import as_mask, collect, decode, row
from decode.toy import NORTH, RAGGED, TINY, ToyForward, random_logits, table_row, toy_decoder
from mk_runtime.decode.eager import EagerDecoder
from mk_runtime.sampling.logits_processors import process_logits
from mk_runtime.sampling.params import NO_DRAFT, Penalties, Sampling
from mk_runtime.sampling.sampler import sample
from mk_runtime.speculative.prompt_lookup import propose

LEAST = torch.finfo().min


@pytest.mark.parametrize("seed", range(20))
def test_pytorch_agrees_with_transformers_processors(seed):
    random, logits = Random(seed), random_logits(20, 70)[seed]
    output = random.choices(range(70), k=random.randint(1, 40))
    frequency, presence = random.uniform(-2, 2), random.uniform(-2, 2)
    repetition = random.uniform(0.1, 2)
    bias = {token: random.uniform(-5, 5) for token in random.sample(range(70), 9)}
    held, allowed = random.sample(range(70), 3), random.sample(range(70), 50)

    expected = logits.clone()
    for token in set(output):  # OpenAI's definition, for which transformers has no processor.
        expected[token] -= output.count(token) * frequency + presence
    processors = generation.LogitsProcessorList([
        generation.RepetitionPenaltyLogitsProcessor(repetition),
        generation.SequenceBiasLogitsProcessor({(token,): each for token, each in bias.items()}),
        generation.MinNewTokensLengthLogitsProcessor(0, 20, held),
        generation.PrefixConstrainedLogitsProcessor(lambda *_: allowed, 1),
    ])  # fmt: skip
    expected = processors(torch.tensor([output]), expected[None])[0]

    ours = Penalties(frequency, presence, repetition, bias, frozenset(held), 20, Counter(output))
    process_logits(logits, ours, as_mask(np.isin(range(70), allowed)), len(output))
    torch.testing.assert_close(logits, expected)


def test_masked_tokens_have_the_least_score_and_no_rank():
    logits = torch.zeros(1, 40)
    process_logits(logits[0], None, as_mask(np.isin(range(40), [3, 39])), 0)
    [drawn] = sample(logits, [Sampling(top_logprobs=4, scored_tokens=(39, 0))], [0])
    assert [token for token, _ in drawn.top] == [3, 39]
    assert drawn.scores == pytest.approx((-math.log(2), LEAST))


class Followed:
    """A row with random options, each of whose tokens is checked against PyTorch."""

    def __init__(self, table, favourites, random, kind):
        self.table, self.random, self.favourites = table, random, favourites
        position, vocabulary = random.randrange(100), table.shape[1]
        options = [
            {"frequency_penalty": 0.7},
            {"presence_penalty": -0.9, "repetition_penalty": 1.6},
            {"bias": {token: random.uniform(-4, 4) for token in random.sample(favourites, 5)}},
            {"suppressed_tokens": frozenset(favourites[::2]), "suppressed_until": position + 7},
        ]
        chosen = [option for bit, option in enumerate(options) if kind >> bit & 1]
        penalties = (
            Penalties(**{k: v for each in chosen for k, v in each.items()}) if chosen else None
        )
        if penalties:
            penalties.count(favourites[0])
        scored = (*favourites, *random.choices(range(vocabulary), k=random.choice([0, 248])))
        self.row = row(
            favourites[0], position, random.randint(8, 14), (), None, penalties, kind >= 16,
            temperature=random.choice([0, 0.8]), seed=kind, scored_tokens=scored * (kind % 3 > 0),
        )  # fmt: skip
        past = random.choices(favourites, k=position)
        self.row = replace(self.row, history=array("q", [*past, favourites[0]]))
        self.mask = None
        self.drafted = 0

    def offer_mask(self, decoder, index):
        if self.row.masked and self.row.remaining:
            bits = np.random.default_rng(self.random.getrandbits(32)).random(self.table.shape[1])
            bits[self.favourites[1]] = 0
            self.mask = as_mask(bits < 0.5) if self.random.random() < 0.8 else None
            decoder.allow(index, self.mask)

    def check(self, ours):
        at = self.row
        logits = table_row(self.table, at.token, at.position).clone()
        process_logits(logits, at.penalties, self.mask, at.position + 1)
        [theirs] = sample(logits[None], [at.sampling], [at.position + 1])
        assert ours.token == theirs.token, at
        assert (ours.logprob, *ours.scores) == pytest.approx(
            (theirs.logprob, *theirs.scores), abs=3e-4
        ), at
        if at.penalties:
            at.penalties.count(ours.token)
        if ours.draft_token != NO_DRAFT:
            before_the_step = at.history[: len(at.history) - ours.draft_index]
            assert ours.draft_token == propose(before_the_step, ours.draft_index + 1)[-1]
        self.drafted += ours.draft_index > 0
        at.history.append(ours.token)
        self.row = replace(
            at, token=ours.token, position=at.position + 1, remaining=at.remaining - 1
        )


def follow_every_mix(decoder, table, rows=32):
    """Parks and shuffles the batch as it goes, so that each column changes hands."""
    random, vocabulary = Random(0), table.shape[1]
    # Tokens that keep coming back, from the edges of the words, the blocks and the vocabulary.
    favourites = [t % vocabulary for t in (0, -1, 31, 32, 4095, 4096, 20_006, 50_000)]
    table[:, favourites] += 25
    table -= 24  # So that the repetition penalty meets both signs.
    everyone = [Followed(table, favourites, random, kind) for kind in range(32)]
    if rows < 32:
        for each in everyone:
            each.row = replace(each.row, remaining=3 * each.row.remaining, pages=row(0, 200).pages)
    while waiting := [each for each in everyone if each.row.remaining]:
        batch = random.sample(waiting, min(rows, len(waiting)))
        decoder.resume([each.row for each in batch])
        for index, each in enumerate(batch):
            decoder.limit_draft(index, random.randrange(9))
            each.offer_mask(decoder, index)
        for _ in range(4):
            if any(each.row.remaining for each in batch):
                for index, sampled in collect(decoder, 1):
                    batch[index].check(sampled)
                    batch[index].offer_mask(decoder, index)
        for index, sampled in decoder.park():
            batch[index].check(sampled)
    return everyone


@pytest.mark.gpu
@pytest.mark.nvcc
@pytest.mark.parametrize("vocabulary", [NORTH, RAGGED, TINY])
def test_the_gpu_agrees_with_pytorch(vocabulary):
    toy = ToyForward(random_logits(7, vocabulary) / 2)
    follow_every_mix(toy_decoder(toy), toy.table)


def follow_drafts(decoder, table, masks_too=False):
    everyone = follow_every_mix(decoder, table, rows=4)
    assert sum(each.drafted for each in everyone) > 20
    assert any(each.drafted for each in everyone if each.row.masked) == masks_too


@pytest.mark.gpu
@pytest.mark.nvcc
@pytest.mark.parametrize("vocabulary", [NORTH, TINY])
def test_every_option_is_exact_inside_a_draft_on_the_gpu(vocabulary):
    toy = ToyForward(random_logits(2, vocabulary) / 2, max_positions=8)
    follow_drafts(toy_decoder(toy), toy.table)


@pytest.mark.gpu
@pytest.mark.nvcc
def test_a_bias_on_every_token_arrives_whole():
    bias = {token: -token / 1000 for token in range(RAGGED)} | {RAGGED - 2: 1.0}
    start = row(penalties=Penalties(bias=bias), scored_tokens=(40_000,))
    ((drawn,),) = decode(toy_decoder(ToyForward(torch.zeros(1, RAGGED))), [start])
    assert drawn.token == RAGGED - 2
    assert drawn.scores[0] - drawn.logprob == pytest.approx(-41, abs=1e-3)


@pytest.mark.gpu
@pytest.mark.nvcc
def test_a_nan_under_a_mask_still_ends_its_row():
    table = torch.zeros(1, TINY)
    table[0, 5] = math.nan
    decoder = toy_decoder(ToyForward(table))
    decoder.resume([row(remaining=5, masked=True)])
    decoder.allow(0, as_mask(np.arange(TINY) != 5))
    assert math.isnan(collect(decoder, 1)[0][1].logprob)


def eager_decoder(table, **options):
    def all_logits(chunks):
        places = (
            (token, at) for each in chunks for at, token in enumerate(each.tokens, each.start)
        )
        return torch.stack([table_row(table, *place) for place in places])

    return EagerDecoder(SimpleNamespace(all_logits=all_logits), **options)


def test_the_eager_decoder_keeps_count_and_waits_for_masks():
    table = random_logits(7, RAGGED) / 2
    follow_every_mix(eager_decoder(table), table)


def test_every_option_is_exact_inside_an_eager_draft():
    table = random_logits(2, RAGGED) / 2
    follow_drafts(eager_decoder(table, max_positions=8), table, masks_too=True)
