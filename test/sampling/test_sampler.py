import itertools
import math
import random
from collections import Counter

import pytest
import torch

from mk_runtime.sampling.noise import gumbel_noise, philox
from mk_runtime.sampling.params import Sampling
from mk_runtime.sampling.sampler import sample

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# Random123's known answers for philox4x32 with 10 rounds: counter, key, result.
KNOWN_ANSWERS = [
    "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
]


def philox_words(counter, seed, device="cpu"):
    words = tuple(torch.tensor([word], device=device) for word in counter)
    return philox(words, [seed]).flatten().tolist()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("line", KNOWN_ANSWERS)
def test_philox_gives_the_published_answers(device, line):
    words = [int(word, 16) for word in line.split()]
    assert philox_words(words[:4], words[4] | words[5] << 32, device) == words[6:]


def test_each_token_takes_its_own_word_of_noise():
    seed, position = 0xFEDCBA9876543210, 123_456
    noise = gumbel_noise([0, seed], [1, position], 11, torch.device("cpu"))[1].tolist()
    words = [philox_words([token // 4, position, 0, 0], seed)[token % 4] for token in range(11)]
    expected = [-math.log(-math.log(((word >> 9) + 0.5) / 2**23)) for word in words]
    assert noise == pytest.approx(expected, abs=1e-5)


def kept_tokens(probabilities, sampling):
    def is_kept(p):
        above = [other for other in probabilities if other > p]
        return (
            (sampling.top_p == 1 or sum(above) <= sampling.top_p)
            and len(above) < (sampling.top_k or math.inf)
            and p >= sampling.min_p * max(probabilities)
        )

    return [token for token, p in enumerate(probabilities) if is_kept(p)]


@pytest.mark.parametrize("device", DEVICES)
def test_a_mixed_batch_with_ties_follows_the_definition(device):
    rng = random.Random(0)
    options = itertools.product([0, 0.5, 1, 4], [0, 0.3, 0.9, 1], [0, 1, 5, 10**12], [0, 0.2, 1])
    samplings = [Sampling(*each, rng.getrandbits(64), rng.randrange(3)) for each in options]
    rng.shuffle(samplings)
    positions = [rng.randrange(500_000) for _ in samplings]
    logits = torch.tensor([[rng.randrange(-12, 12) / 4 for _ in range(50)] for _ in samplings])
    logits[:, 7] = -math.inf
    drawn = sample(logits.to(device), samplings, positions)
    for row, sampling, position, sampled in zip(logits, samplings, positions, drawn, strict=True):
        logprobs = (row.double() / (sampling.temperature or 1)).log_softmax(0)
        noise = gumbel_noise([sampling.seed], [position], 50, row.device)[0]
        scores = logprobs + noise if sampling.temperature else logprobs
        kept = kept_tokens(logprobs.exp().tolist(), sampling)
        assert sampled.token == max(kept, key=scores.__getitem__)
        assert sampled.logprob == pytest.approx(logprobs[sampled.token].item(), abs=1e-5)
        best = logprobs.topk(sampling.top_logprobs).values.tolist()
        assert [logprob for _, logprob in sampled.top] == pytest.approx(best, abs=1e-5)
        assert [logprobs[token].item() for token, _ in sampled.top] == best


def test_draws_follow_the_filtered_distribution():
    probabilities, draws = [0.05, 0.4, 0.1, 0.25, 0.2], 4000
    logits = 2 * torch.tensor([probabilities] * draws).log()
    drawn = sample(logits, [Sampling(temperature=2, top_p=0.9, seed=1)] * draws, range(draws))
    counts = Counter(sampled.token for sampled in drawn)
    expected = {token: draws * probabilities[token] / 0.95 for token in (1, 2, 3, 4)}
    assert counts.keys() == expected.keys()
    chi_square = sum((counts[token] - count) ** 2 / count for token, count in expected.items())
    assert chi_square < 16.3  # Exceeded once in a thousand, with 3 degrees of freedom.


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1, top_p=0.5, top_logprobs=1)])
def test_broken_logits_spoil_only_their_row(device, sampling):
    rows = [[0, math.nan, 1], [0, math.inf, 1], [-math.inf] * 3, [0, 1, 50]]
    *broken, healthy = sample(torch.tensor(rows, device=device), [sampling] * 4, range(4))
    assert [(each.token, math.isnan(each.logprob)) for each in broken] == [(0, True)] * 3
    assert (healthy.token, healthy.logprob) == (2, 0)


@pytest.mark.parametrize(("temperature", "logprob"), [(1e-300, 0), (1e300, math.log(0.5))])
def test_extreme_temperatures(temperature, logprob):
    (sampled,) = sample(torch.tensor([[30, -math.inf, 40]]), [Sampling(temperature)], [0])
    assert sampled.logprob == pytest.approx(logprob)
