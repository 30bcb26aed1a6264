"""Serves made-up requests before the server opens, so that no client pays for a cold start."""

import logging
from collections.abc import Callable

from mk_frontend.messages import Failed, Generate, Output
from mk_runtime.runner.memory_plan import BatchLimits
from mk_runtime.scheduler.loop import Scheduler, Send

log = logging.getLogger(__name__)

SCORED_TOKENS = 256


def warm_up(
    new_scheduler: Callable[[Send], Scheduler], vocab_size: int, limits: BatchLimits
) -> None:
    """Run the largest chunk and the largest batch, so that a lack of memory shows now."""
    outputs: list[Output] = []
    scheduler = new_scheduler(outputs.extend)
    for lengths in ([limits.chunk_tokens], [4] * limits.rows):
        for row, length in enumerate(lengths):
            scheduler.submit(_request(row, min(length, scheduler.max_context - 1), vocab_size))
        while not scheduler.idle:
            scheduler.step()
    scheduler.flush_cache()
    if any(isinstance(output.finish, Failed) for output in outputs):
        log.warning("The model gave logits that were not finite during warm-up.")


def _request(row: int, length: int, vocab_size: int) -> Generate:
    return Generate(
        id=str(row),
        prompt=[(row + position) % vocab_size for position in range(length)],
        max_new_tokens=4,
        temperature=1.0,
        top_p=0.95,
        logprobs=True,
        top_logprobs=2,
        prompt_logprobs_from=max(1, length - SCORED_TOKENS),
    )
