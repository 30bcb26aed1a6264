"""The fixed sizes that the scheduler, the forward pass and the kernel share."""

PAGE_TOKENS = 64
MAX_CACHE_GROUPS = 2
MAX_COLUMNS = 32
"""The most tokens in a decode step, and so the most requests that decode at once."""
MAX_POSITIONS = 8
"""The most tokens that one request has in a step: its own, and a draft."""


def ceil_div(amount: int, unit: int) -> int:
    return -(-amount // unit)


def pages_for(tokens: int) -> int:
    return ceil_div(tokens, PAGE_TOKENS)
