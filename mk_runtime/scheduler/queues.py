"""Who goes next: among the requests that wait for pages, and among those being prefilled."""

from collections import OrderedDict
from collections.abc import Callable
from itertools import islice

from mk_runtime.scheduler.request import Request

# Only the front of the queue is reordered, so that a long queue costs no more for each request.
LOOKAHEAD = 64
# Prompts that have fewer tokens than this to prefill count as equally cheap.
CHEAP_TOKENS = 2048
OVERDUE_SECONDS = 10.0
OVERDUE_CHUNKS = 4

Leader = tuple[Request, int]
"""A request that is about to put that many of its pages into the prefix cache."""


class WaitingQueue:
    """Cheap prompts go before dear ones, and those of like cost in the order of their arrival.

    So warm conversations take turns, whatever their lengths and whichever tier holds them.
    """

    def __init__(self, cached_tokens: Callable[[Request], int]) -> None:
        self.tokens = 0
        self._cached_tokens = cached_tokens
        self._costs: OrderedDict[Request, int | None] = OrderedDict()
        self._leader_of: dict[Request, Leader] = {}
        self._followers: dict[Leader, list[Request]] = {}

    def __len__(self) -> int:
        return len(self._costs) + len(self._leader_of)

    def __contains__(self, request: Request) -> bool:
        return request in self._costs or request in self._leader_of

    def add(self, request: Request) -> None:
        self._costs[request] = None
        self._costs.move_to_end(request, last=not request.retractions)
        self.tokens += len(request.tokens)

    def remove(self, request: Request) -> None:
        del (self._costs if request in self._costs else self._leader_of)[request]
        self.tokens -= len(request.tokens)

    def set_aside(self, request: Request, leader: Leader) -> None:
        """A request that only waits for another's pages must not stand in anyone's way."""
        del self._costs[request]
        self._leader_of[request] = leader
        self._followers.setdefault(leader, []).append(request)

    def wake(self, is_done: Callable[[Request, int], bool]) -> None:
        for leader in [each for each in self._followers if is_done(*each)]:
            for request in reversed(self._followers.pop(leader)):
                if self._leader_of.pop(request, None):
                    self._costs[request] = None
                    self._costs.move_to_end(request, last=False)

    def in_order(self, now: float) -> list[Request]:
        def rank(request: Request) -> tuple[int, int]:
            goes_first = request.retractions or is_overdue(request, now)
            return -1 if goes_first else self._cost(request), request.number

        front = list(islice(self._costs, LOOKAHEAD))
        return sorted(front, key=rank) if len(front) > 1 else front

    def _cost(self, request: Request) -> int:
        """Grows by one as the prefill doubles. Looked up once, so it may be out of date."""
        if (cost := self._costs[request]) is None:
            uncached = len(request.tokens) - self._cached_tokens(request)
            cost = self._costs[request] = (uncached // CHEAP_TOKENS).bit_length()
        return cost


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
