"""Times decode steps. It reads the requests' step counts, so it adds no work for each token."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from mk_runtime.scheduler.request import Request


class Run(NamedTuple):
    """Steps of one batch without a pause."""

    steps: int
    seconds: float
    contexts: Sequence[int]


class StepTimer:
    def __init__(self) -> None:
        self._rows: list[tuple[Request, int]] = []
        self._began = 0.0
        self._longest: Run | None = None

    def start(self, requests: Sequence[Request]) -> None:
        self._rows = [(request, request.steps) for request in requests]
        self._began = time.monotonic()

    def stop(self) -> None:
        steps = max((request.steps - before for request, before in self._rows), default=0)
        if steps > (self._longest.steps if self._longest else 0):
            contexts = [len(request.tokens) - steps // 2 for request, _ in self._rows]
            self._longest = Run(steps, time.monotonic() - self._began, contexts)
        self._rows = []

    def take_longest(self) -> Run | None:
        """The longest run since the last call."""
        if any(request.steps > before for request, before in self._rows):
            running = [request for request, _ in self._rows]
            self.stop()
            self.start(running)
        longest, self._longest = self._longest, None
        return longest
