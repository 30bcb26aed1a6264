"""Simulated acceptance, for timing random weights. csrc/sampler/simulation.cuh does the same."""

from torch import Tensor

_PUSH = 1e4


def steer(logits: Tensor, draft_token: int, position: int, tokens_a_step: float) -> None:
    """Make the draw for `position` accept or reject its guess, so that steps are that long."""
    hundredths = round(100 * tokens_a_step)
    ends_step = 100 * position // hundredths != 100 * (position + 1) // hundredths
    logits[draft_token] += -_PUSH if ends_step else _PUSH
