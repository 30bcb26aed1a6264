"""Penalties, biases and masks in PyTorch. csrc/sampler has the same for the GPU."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from mk_runtime.sampling.params import Mask, Penalties


def process_logits(logits: Tensor, penalties: Penalties | None, mask: Mask, position: int) -> None:
    """Change one row in place, before the token for `position` is drawn from it.

    Tokens are ruled out by adding -infinity, so that a NaN stays and ends its row.
    """
    if penalties is not None:
        if penalties.counts:
            _penalize(logits, penalties)
        if penalties.bias:
            logits.index_add_(0, *_as_tensors(penalties.bias, logits))
        if position < penalties.suppressed_until:
            logits[list(penalties.suppressed_tokens)] -= math.inf
    if mask is not None:
        bits = np.unpackbits(mask.view(np.uint8), count=len(logits), bitorder="little")
        allowed = torch.from_numpy(bits.view(np.bool_)).to(logits.device)
        logits += torch.where(allowed, 0.0, -math.inf)


def _penalize(logits: Tensor, penalties: Penalties) -> None:
    tokens, counts = _as_tensors(penalties.counts, logits)
    seen = logits[tokens] - (penalties.frequency_penalty * counts + penalties.presence_penalty)
    scale = penalties.repetition_penalty
    logits[tokens] = torch.where(seen < 0, seen * scale, seen / scale)


def _as_tensors(by_token: Mapping[int, float], like: Tensor) -> tuple[Tensor, Tensor]:
    tokens = torch.tensor(list(by_token), device=like.device)
    return tokens, like.new_tensor(list(by_token.values()))
