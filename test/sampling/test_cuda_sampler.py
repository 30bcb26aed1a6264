"""The CUDA sampler and the real device table, behind a toy forward pass."""

import math
import os
import re
import subprocess
import sys
from collections import Counter
from random import Random

import pytest
import torch

from decode.driving import check_random_schedule, decode, row
from decode.toy import (
    COLUMNS,
    NORTH,
    POOL_PAGES,
    RAGGED,
    TINY,
    ToyForward,
    random_logits,
    table_row,
    toy_decoder,
)
from mk_runtime.decode.device import build_sampler
from mk_runtime.sampling.sampler import sample

pytestmark = pytest.mark.nvcc

SETTINGS = [
    {},
    {"top_k": 3, "top_p": 0.5},
    {"temperature": 1.0},
    {"temperature": 1.0, "top_p": 0.95},
    {"temperature": 0.7, "top_p": 0.3},
    {"temperature": 1.5, "top_k": 5},
    {"temperature": 1.0, "top_k": 1},
    {"temperature": 1.0, "min_p": 0.1},
    {"temperature": 2.0, "top_p": 0.8, "top_k": 12, "min_p": 0.2},
    {"temperature": 1.0, "top_p": 0.0},
    {"temperature": 1.0, "min_p": 1.0},
    {"temperature": 1e-6},
]


def test_the_sampler_spills_no_register():
    spills = re.findall(r"(\d+) bytes (?:stack frame|spill)", build_sampler(NORTH).report)
    assert set(spills) == {"0"}


@pytest.mark.gpu
@pytest.mark.parametrize("vocabulary", [NORTH, RAGGED, TINY])
def test_it_draws_what_pytorch_draws(vocabulary):
    table, random = random_logits(7, vocabulary), Random(0)
    rows = [
        row(1, random.randrange(4000), 3, seed=random.getrandbits(64), top_logprobs=top, **setting)
        for setting in SETTINGS
        for top in (0, random.choice([1, 5, 32]))
    ]
    for start, drawn in zip(rows, decode(toy_decoder(ToyForward(table)), rows), strict=True):
        positions = range(start.position, start.position + 3)
        inputs = [start.token, drawn[0].token, drawn[1].token]
        logits = torch.stack([table_row(table, *at) for at in zip(inputs, positions, strict=True)])
        expected = sample(logits.cuda(), [start.sampling] * 3, [p + 1 for p in positions])
        for ours, theirs in zip(drawn, expected, strict=True):
            assert ours.token == theirs.token, start.sampling
            assert ours.logprob == pytest.approx(theirs.logprob, abs=2e-4), start.sampling
            assert len(ours.top) == len(theirs.top)
            if start.sampling.temperature != 1e-6:
                assert [token for token, _ in ours.top] == [token for token, _ in theirs.top]
                assert dict(ours.top) == pytest.approx(dict(theirs.top), abs=2e-4)


def exact_distribution(logits, temperature, top_p=1.0, top_k=math.inf, min_p=0.0):
    """Straight from the definition, over a dict of token to logit."""
    weights = {token: math.exp(logit / temperature) for token, logit in logits.items()}
    kept = {}
    for token, weight in weights.items():
        above = [other for other in weights.values() if other > weight]
        within_mass = sum(above) <= top_p * sum(weights.values())
        if within_mass and len(above) < top_k and weight >= min_p * max(weights.values()):
            kept[token] = weight
    return {token: weight / sum(kept.values()) for token, weight in kept.items()}


@pytest.mark.gpu
@pytest.mark.parametrize("setting", [s for s in SETTINGS if s.get("temperature", 0) > 0.1], ids=str)
def test_draws_follow_the_exact_distribution(setting):
    # Tokens all over the cluster, in tied pairs. The rest are masked.
    tokens = Random(1).sample(range(RAGGED), 20)
    logits = {token: -0.375 * (rank // 2) for rank, token in enumerate(tokens)}
    table = torch.full((1, RAGGED), -math.inf)
    table[0, tokens] = torch.tensor(list(logits.values()))
    rows = [row(remaining=1000, seed=seed, **setting) for seed in range(COLUMNS)]
    drawn = decode(toy_decoder(ToyForward(table)), rows)
    counts = Counter(sampled.token for samples in drawn for sampled in samples)

    exact = exact_distribution(logits, **setting)
    assert counts.keys() == exact.keys()
    means = {token: share * counts.total() for token, share in exact.items()}
    chi_square = sum((counts[token] - mean) ** 2 / mean for token, mean in means.items())
    p_value = torch.special.gammaincc(*torch.tensor([len(exact) - 1, chi_square]) / 2)
    assert p_value > 1e-4


@pytest.mark.gpu
def test_a_seeded_row_gives_the_same_bits_wherever_it_stands():
    decoder = toy_decoder(ToyForward(random_logits(7, NORTH)))
    seeded = row(remaining=20, temperature=1.0, top_p=0.9, seed=2**63 + 5, top_logprobs=3)
    (alone,) = decode(decoder, [seeded])
    assert len({sampled.token for sampled in alone}) > 10
    for width, column in [(1, 0), (8, 3), (32, 31)]:
        rows = [row(remaining=1 + i, seed=i, **SETTINGS[i % len(SETTINGS)]) for i in range(width)]
        rows[column] = seeded
        assert decode(decoder, rows)[column] == alone


@pytest.mark.gpu
def test_ties_go_to_the_lowest_token_and_masked_tokens_are_not_ranked():
    table = torch.full((1, RAGGED), -math.inf)
    table[0, [RAGGED - 1, 32_768, 2_049, 9]] = torch.tensor([0.0, 0.0, -0.0, -1.0])
    ((sampled,),) = decode(toy_decoder(ToyForward(table)), [row(top_logprobs=8)])
    assert sampled.token == 2_049
    assert sampled.logprob == pytest.approx(-math.log(3 + math.exp(-1)), abs=1e-5)
    assert [token for token, _ in sampled.top] == [2_049, 32_768, RAGGED - 1, 9]


@pytest.mark.gpu
@pytest.mark.parametrize(("place", "bad"), [(-1, math.nan), (7, math.inf), (..., -math.inf)])
def test_a_row_with_bad_logits_ends_alone(place, bad):
    table = random_logits(100, RAGGED)
    table[:, 0] = 100  # So the token is always 0, and the position alone picks the logits.
    table_row(table, 0, 52)[place] = bad
    rows = [row(0, position, 10, temperature=1.0, top_k=4) for position in (50, 0)]
    non_finite, healthy = decode(toy_decoder(ToyForward(table)), rows, count=13)
    assert [math.isnan(sampled.logprob) for sampled in non_finite] == [False, False, True]
    assert non_finite[-1].token == 0
    assert [math.isnan(sampled.logprob) for sampled in healthy] == [False] * 10


@pytest.mark.gpu
@pytest.mark.parametrize(("seed", "width"), [(0, 3), (1, 8), (2, COLUMNS), (3, COLUMNS)])
def test_random_schedules_lose_and_repeat_no_token(seed, width):
    table = random_logits(61, RAGGED)
    table[:, :100] += 30  # Keeps the tokens among those that the schedule may stop on.
    best = table.argmax(1).tolist()
    decoder = toy_decoder(ToyForward(table, max_columns=width, max_positions=[1, 8][seed % 2]))
    assert decoder.max_columns == width
    check_random_schedule(decoder, lambda *at: table_row(best, *at), Random(seed), 100, POOL_PAGES)


@pytest.mark.gpu
def test_decoding_waits_for_earlier_work_on_pytorch_s_stream():
    toy = ToyForward(torch.zeros(1, TINY))
    decoder = toy_decoder(toy)
    with torch.cuda.stream(torch.cuda.Stream()):
        toy.table[0, 4].fill_(1)  # Loading a kernel may wait for the GPU, so load this one first.
        torch.cuda._sleep(100_000_000)
        toy.table[0, 5].fill_(2)
        assert decode(decoder, [row()])[0][0].token == 5


TRAP = f"""
import torch
from decode.driving import decode, row
from decode.toy import NORTH, RAGGED, TINY, random_logits, ToyForward, toy_decoder
from mk_runtime.errors import DeviceFault

decoder = toy_decoder(ToyForward(torch.zeros(1, {TINY}), trap_position=5))
try:
    decode(decoder, [row(remaining=10)])
except DeviceFault as fault:
    decoder.close()
    print(fault, flush=True)
"""


@pytest.mark.gpu
def test_a_trap_becomes_a_device_fault():
    # In a process of its own, since a trap ends the CUDA context.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", TRAP]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert re.fullmatch(r"A decode step failed .*: the toy trapped\n", done.stdout), done.stderr
