"""Who goes next: among the requests that wait for pages, and among those being prefilled."""

from collections import OrderedDict
from itertools import islice

from mk_runtime.cache.block_tables import PagedCache
from mk_runtime.scheduler.request import Request

# Only the front of the queue is reordered, so that a long queue costs no more for each request.
LOOKAHEAD = 64
OVERDUE_SECONDS = 10.0
OVERDUE_CHUNKS = 4


class WaitingQueue:
    """Longest cached prefix first, then shortest. Nobody passes a request that is overdue."""

    def __init__(self, cache: PagedCache) -> None:
        self.tokens = 0
        self._cache = cache
        self._cached: OrderedDict[Request, int | None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._cached)

    def __contains__(self, request: Request) -> bool:
        return request in self._cached

    def add(self, request: Request) -> None:
        self._cached[request] = None
        self._cached.move_to_end(request, last=not request.retractions)
        self.tokens += len(request.tokens)

    def remove(self, request: Request) -> None:
        del self._cached[request]
        self.tokens -= len(request.tokens)

    def in_order(self, now: float) -> list[Request]:
        def rank(request: Request) -> tuple[int, ...]:
            if is_overdue(request, now):
                return (0, request.number)
            return (1, -self._cached_tokens(request), len(request.tokens))

        front = list(islice(self._cached, LOOKAHEAD))
        return sorted(front, key=rank) if len(front) > 1 else front

    def _cached_tokens(self, request: Request) -> int:
        """Looked up once. It only orders the queue, so it may be out of date."""
        cached = self._cached[request]
        if cached is None:
            cached = self._cached[request] = self._cache.cached(request.history, request.reusable)
        return cached


def is_overdue(request: Request, now: float) -> bool:
    return now - request.arrival >= OVERDUE_SECONDS


class PrefillQueue(dict[Request, int]):
    """The requests being prefilled, each with the number of chunks in a row that left it out."""

    def in_order(self) -> list[Request]:
        """Those that were left out too often come first, then those with fewest tokens left."""

        def rank(request: Request) -> tuple[int, int]:
            return -self[request] if self[request] >= OVERDUE_CHUNKS else 0, request.unfilled

        return sorted(self, key=rank)

    def record_chunk(self, served: list[Request]) -> None:
        for request in self:
            self[request] = 0 if request in served else self[request] + 1
