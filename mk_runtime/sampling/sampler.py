"""The sampler in PyTorch. It draws the same tokens as the CUDA one, from the same noise."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mk_runtime.sampling.noise import gumbel_noise
from mk_runtime.sampling.params import Sampled, Sampling
from mk_runtime.sampling.upload import upload

ROWS_AT_ONCE = 16


def sample(
    logits: Tensor, samplings: Sequence[Sampling], positions: Sequence[int]
) -> list[Sampled]:
    """Draw a token from each row of float32 logits. It will stand at its entry of `positions`."""
    blocks = (slice(row, row + ROWS_AT_ONCE) for row in range(0, len(logits), ROWS_AT_ONCE))
    return [
        sampled
        for rows in blocks
        for sampled in _sample_block(logits[rows], samplings[rows], positions[rows])
    ]


def most_likely(logprobs: Tensor, counts: Sequence[int]) -> list[tuple[tuple[int, float], ...]]:
    """The first `count` (token, logprob) pairs of each row, but for impossible tokens."""
    if not any(counts):
        return [()] * len(counts)
    values, tokens = logprobs.topk(min(max(counts), logprobs.shape[1]))

    def first(ids: list[int], row: list[float], count: int) -> tuple[tuple[int, float], ...]:
        possible = (pair for pair in zip(ids, row, strict=True) if pair[1] != -math.inf)
        return tuple(sorted(possible, key=lambda pair: (-pair[1], pair[0]))[:count])

    return list(map(first, tokens.tolist(), values.tolist(), counts))


def _sample_block(
    logits: Tensor, samplings: Sequence[Sampling], positions: Sequence[int]
) -> list[Sampled]:
    temperatures = _column([sampling.temperature or 1.0 for sampling in samplings], logits)
    temperatures.clamp_(torch.finfo().tiny, torch.finfo().max)
    # With the peak at 0, no temperature can overflow. A NaN or infinite peak gives a NaN row.
    scaled = (logits - logits.amax(1, keepdim=True)) / temperatures
    logprobs = scaled.log_softmax(1)
    tokens = logits.argmax(1)
    if rows := [row for row, sampling in enumerate(samplings) if sampling.temperature > 0]:
        index = upload(rows, logits.device)
        tokens[index] = _draw(
            scaled[index], [samplings[row] for row in rows], [positions[row] for row in rows]
        )
    chosen = logprobs.gather(1, tokens[:, None]).flatten().tolist()
    tops = most_likely(logprobs, [sampling.top_logprobs for sampling in samplings])
    scores = [_scores(logprobs, row, each.scored_tokens) for row, each in enumerate(samplings)]
    drawn = map(Sampled, tokens.tolist(), chosen, tops, scores)
    return [Sampled(0, math.nan) if math.isnan(each.logprob) else each for each in drawn]


def _scores(logprobs: Tensor, row: int, tokens: Sequence[int]) -> tuple[float, ...]:
    if not tokens:
        return ()
    return tuple(logprobs[row, list(tokens)].clamp_(min=torch.finfo().min).tolist())


def _draw(scaled: Tensor, samplings: Sequence[Sampling], positions: Sequence[int]) -> Tensor:
    seeds = [sampling.seed for sampling in samplings]
    scores = gumbel_noise(seeds, positions, scaled.shape[1], scaled.device).add_(scaled)
    return scores.masked_fill_(scaled < _lowest_kept(scaled, samplings), -math.inf).argmax(1)


def _lowest_kept(scaled: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """Each filter keeps the logits from some floor up, so ties are kept or dropped together."""
    vocab_size = scaled.shape[1]
    floor = _column([sampling.min_p for sampling in samplings], scaled).log()
    if all(sampling.top_p >= 1 and sampling.top_k <= 0 for sampling in samplings):
        return floor
    ordered = _descending(scaled)
    mass = ordered.exp().cumsum(1, dtype=torch.float64)
    top_p = _column([sampling.top_p for sampling in samplings], mass)
    last_by_mass = torch.searchsorted(mass, top_p * mass[:, -1:], right=True)
    counts = [min(s.top_k, vocab_size) if s.top_k > 0 else vocab_size for s in samplings]
    last_by_count = _column(counts, last_by_mass) - 1
    return floor.maximum(ordered.gather(1, last_by_mass.minimum(last_by_count)))


def _descending(rows: Tensor) -> Tensor:
    if rows.is_cuda:
        return rows.sort(descending=True).values
    negated = -rows
    negated.numpy().sort()  # Vectorised, and many times faster than torch's sort on a CPU.
    return negated.neg_()


def _column(values: Sequence[float], like: Tensor) -> Tensor:
    return upload(values, like.device, like.dtype)[:, None]
