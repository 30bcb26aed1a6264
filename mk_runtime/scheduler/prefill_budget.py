"""Shares the device between prefill and decode."""

import math
from collections import Counter
from collections.abc import Callable

from mk_runtime.models.spec import Attention, ExpertMlp, ModelSpec

# With a decode step and the hand-overs, a stream then waits under 150 ms for a token.
CHUNK_SECONDS = 0.11
DECODE_SHARE = 0.28
# Below this, reading the weights costs more than the arithmetic, and a chunk gets no quicker.
LEAST_CHUNK_TOKENS = 256


class PrefillCost:
    """Counts multiply-adds, since a token deep in a long prompt costs more than an early one."""

    def __init__(self, spec: ModelSpec) -> None:
        self._weights = 0
        self._keys: Counter[float] = Counter()
        """The cost of each visible key, by the window."""
        for mixer, mlp in ((layer.mixer, layer.mlp) for layer in spec.layers):
            width = mlp.width
            if isinstance(mlp, ExpertMlp):
                width = mlp.width * mlp.top_k + mlp.shared_width
            mixing = sum(mixer.projections) + mixer.output_values
            self._weights += spec.hidden_size * (mixing + 3 * width)
            if isinstance(mixer, Attention):
                self._keys[mixer.window or math.inf] += 2 * mixer.query_values

    def of(self, start: int, tokens: int) -> float:
        return tokens * self._token(start + tokens / 2)

    def tokens_within(self, start: int, cost: float) -> int:
        """Errs on the low side."""
        too_many = cost / self._token(start)
        return int(cost / self._token(start + too_many / 2))

    def _token(self, position: float) -> float:
        return self._weights + sum(cost * min(position, size) for size, cost in self._keys.items())


class ChunkBudget:
    """What is left of one forward pass."""

    def __init__(self, model: PrefillCost, tokens: int, cost: float) -> None:
        self.spent = 0.0
        self._model = model
        self._tokens = tokens
        self._cost = cost
        self._used = 0

    def room(self, start: int) -> int:
        """How many tokens from position `start` on still fit."""
        left = self._tokens - self._used
        if self._cost == math.inf:
            return left
        affordable = self._model.tokens_within(start, max(0.0, self._cost - self.spent))
        return min(left, max(affordable, LEAST_CHUNK_TOKENS - self._used))

    def spend(self, start: int, tokens: int) -> None:
        self._used += tokens
        self.spent += self._model.of(start, tokens)


class PrefillPacer:
    """Learns how much prefill fits between two tokens of a stream, and when the next is due."""

    def __init__(self, cost: PrefillCost, chunk_tokens: int, clock: Callable[[], float]) -> None:
        self.clock = clock
        self._model = cost
        self._chunk_tokens = chunk_tokens
        self._affordable = 0.0
        self._decode_until = -math.inf

    def prefill_is_due(self, decoding: bool) -> bool:
        return not decoding or self.clock() >= self._decode_until

    def budget(self, decoding: bool) -> ChunkBudget:
        cost = self._affordable if decoding else math.inf
        return ChunkBudget(self._model, self._chunk_tokens, cost)

    def record(self, chunk: ChunkBudget, seconds: float, paused_decoding: bool) -> None:
        estimate = chunk.spent * CHUNK_SECONDS / max(seconds, 1e-6)
        # A short chunk is mostly fixed cost, so it never lowers the budget. A slow one may be
        # chance, so it halves the budget at most.
        floor = self._affordable if seconds <= CHUNK_SECONDS else self._affordable / 2
        self._affordable = max(estimate, floor)
        if paused_decoding:
            self._decode_until = self.clock() + seconds * DECODE_SHARE / (1 - DECODE_SHARE)
