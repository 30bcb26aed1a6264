"""How many pages each cache group gets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mk_runtime.cache.groups import CacheGroup
from mk_runtime.sizes import PAGE_TOKENS, pages_for

# For North on an 80 GB card, this leaves the full pool four conversations of 128K tokens.
SLIDING_SHARE = 0.3
# Pages that a decoding row holds beyond the one that it is writing.
PAGES_AHEAD = 2
# Attention kernels index a layer's keys with 32 bits, and so does a copy to the host.
MAX_LAYER_BYTES = 2**31 - 1
# For Qwen3.8-27B in FP8 on an 80 GB card, this leaves KV for about four conversations of 120K.
STATE_SHARE = 0.25
# A request's own state, and its snapshots: the ends of its prompt, its answer and the user's turn.
USEFUL_SLOTS_A_ROW = 4
LEAST_SLOTS = 4


@dataclass(frozen=True)
class PoolRequest:
    budget_bytes: int
    rows: int
    chunk_tokens: int
    max_tokens: int | None = None
    sliding_ratio: float | None = None
    """Tokens in the sliding pool for each token in the full pool."""


def plan_pools(groups: Sequence[CacheGroup], request: PoolRequest) -> tuple[int, ...]:
    """The usable pages of each group. With each pool's page 0, they fit the budget."""
    budget = max(0, request.budget_bytes - sum(group.page_bytes for group in groups))
    most = MAX_LAYER_BYTES // (math.prod(groups[0].page_shape) * groups[0].dtype.itemsize) - 1
    if request.max_tokens is not None:
        most = min(most, request.max_tokens // PAGE_TOKENS)
    if len(groups) == 1:
        return (min(most, budget // groups[0].page_bytes),)

    full, sliding = groups
    if (ratio := request.sliding_ratio) is not None:
        pages = min(most, int(budget / (full.page_bytes + ratio * sliding.page_bytes)))
        return pages, int(pages * ratio)

    # A row holds two windows: the one at the end of its prompt, and the one that slides.
    one_prefill = sliding.least_pages + pages_for(request.chunk_tokens)
    useful = request.rows * (2 * sliding.least_pages + PAGES_AHEAD) + one_prefill
    share = int(budget * (SLIDING_SHARE if full.layers else 1)) // sliding.page_bytes
    equal_pools = min(most, budget // (full.page_bytes + sliding.page_bytes))
    pages = min(equal_pools, useful, max(share, one_prefill))
    left = budget - pages * sliding.page_bytes
    return min(most, left // full.page_bytes) if full.layers else most, pages


def plan_state_slots(slot_bytes: int, request: PoolRequest, reuse: bool) -> int:
    """The usable slots for states and their snapshots."""
    share = int(STATE_SHARE * request.budget_bytes) // slot_bytes - 1
    if not reuse:
        return min(request.rows, max(share, 1))
    return max(min(share, USEFUL_SLOTS_A_ROW * (request.rows + 1)), LEAST_SLOTS)
