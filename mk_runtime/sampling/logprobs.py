"""The logprobs of a prompt's tokens, a few rows at a time because a row can take a megabyte."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mk_frontend.messages import Logprob
from mk_runtime.sampling.sampler import most_likely

LOGIT_ROWS = 128
"""The most rows of logits that exist at once."""


def score_tokens(
    logits: Callable[[Tensor], Tensor],
    hidden: Tensor,
    next_tokens: Sequence[int],
    top_logprobs: int = 0,
    token_ids: Sequence[int] = (),
) -> list[Logprob]:
    """How likely each of `next_tokens` is after its row of `hidden`, at temperature 1."""

    def score(rows: slice) -> list[Logprob]:
        tokens = next_tokens[rows]
        logprobs = logits(hidden[rows]).log_softmax(1)
        wanted = torch.tensor([[token, *token_ids] for token in tokens], device=hidden.device)
        found = logprobs.gather(1, wanted).tolist()
        tops = most_likely(logprobs, [top_logprobs] * len(tokens))
        return [Logprob(own, top, others) for (own, *others), top in zip(found, tops, strict=True)]

    starts = range(0, len(next_tokens), LOGIT_ROWS)
    return [each for row in starts for each in score(slice(row, row + LOGIT_ROWS))]
