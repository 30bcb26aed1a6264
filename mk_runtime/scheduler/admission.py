"""Which requests hold pages: admission, the pages of a chunk, preemption and release."""

from mk_runtime.cache.block_tables import BlockTable, PagedCache
from mk_runtime.cache.groups import FULL
from mk_runtime.scheduler.prefill import PrefillSlice
from mk_runtime.scheduler.prefill_budget import ChunkBudget
from mk_runtime.scheduler.queues import PrefillQueue, WaitingQueue, is_overdue
from mk_runtime.scheduler.request import Request
from mk_runtime.scheduler.running_batch import RunningBatch, granted_length
from mk_runtime.sizes import PAGE_TOKENS

# How many waiting requests may fail to fit before admission gives up until pages come back.
ADMISSION_MISSES = 8


class Admission:
    """Preemption takes the newest request. Every request fits the pools by itself, so the oldest
    one always finishes and the queue cannot stall."""

    def __init__(self, cache: PagedCache, batch: RunningBatch, max_running: int) -> None:
        self.waiting = WaitingQueue(cache)
        self.prefilling = PrefillQueue()
        self.stuck = False
        """Nothing can be prefilled until a request arrives or leaves."""
        self._cache = cache
        self._batch = batch
        self._max_running = max_running

    @property
    def running(self) -> list[Request]:
        return [*self.prefilling, *self._batch.requests]

    def enqueue(self, request: Request) -> None:
        self.waiting.add(request)
        self.stuck = False

    def plan_chunk(self, budget: ChunkBudget, now: float) -> list[PrefillSlice]:
        """Admit what fits, and take the pages of the next chunk. The decoder may be running."""
        self._admit(now)
        slices = self._take_slices(budget)
        while not slices and self.prefilling and not self._batch.requests:
            self._preempt_newest()
            slices = self._take_slices(budget)
        self.prefilling.record_chunk([part.request for part in slices])
        self.stuck = not slices
        return slices

    def start_decoding(self, request: Request) -> None:
        """Only while parked."""
        self._cache.insert_prompt(request.table)
        del self.prefilling[request]
        self._batch.requests.append(request)

    def make_room_to_decode(self) -> None:
        """Give every row the page of its next step. Only while parked."""
        if self._batch.take_next_pages():
            return
        for request in self._batch.requests:
            self._cache.trim(request.table, len(request.tokens))
        for request in self.running:
            self._cache.insert(request.table)
        while not self._batch.take_next_pages():
            self._preempt_newest()

    def release(self, request: Request, keep_cached: bool = True) -> None:
        """Take a request off its list and give back its pages. For a row, only while parked."""
        self.stuck = False
        if request in self.waiting:
            self.waiting.remove(request)
            return
        if self.prefilling.pop(request, None) is None:
            self._batch.requests.remove(request)
        (self._cache.release if keep_cached else self._cache.discard)(request.table)

    def _admit(self, now: float) -> None:
        if len(self.running) >= self._max_running:
            return
        misses = 0
        for request in self.waiting.in_order(now):
            if not self._try_to_admit(request):
                misses += 1
                if misses == ADMISSION_MISSES or is_overdue(request, now):
                    return
            elif len(self.running) == self._max_running:
                return

    def _try_to_admit(self, request: Request) -> bool:
        table = self._cache.acquire(request.history, request.reusable)
        fits = not self.running or self._fits(request, table)
        if not fits or self._is_about_to_be_cached(request, table):
            self._cache.discard(table)
            return False
        self._cache.reserve(table, len(request.tokens))
        request.table = table
        if not request.retractions:
            request.cached_tokens = table.filled
        self.waiting.remove(request)
        self.prefilling[request] = 0
        return True

    def _is_about_to_be_cached(self, request: Request, table: BlockTable) -> bool:
        """Whether the request begins with a prompt or system prompt that is being prefilled."""
        for other in self.prefilling if self._cache.reuse else ():
            coming = [len(other.tokens) // PAGE_TOKENS - 1]
            if other.table.shared < other.history.system_pages:
                coming.append(other.history.system_pages)
            for pages in coming:
                would_help = table.shared < pages <= request.reusable // PAGE_TOKENS
                if would_help and other.history.prefix(pages) == request.history.prefix(pages):
                    return True
        return False

    def _fits(self, request: Request, table: BlockTable) -> bool:
        """Counts each request's tokens so far and a few pages more, never its `max_new_tokens`."""
        claims = [(table, request), *((other.table, other) for other in self.running)]

        def is_short(group: int) -> bool:
            demands = (self._cache.demand(held, granted_length(by), group) for held, by in claims)
            return sum(demands) > self._cache.available()[group]

        groups = range(len(self._cache.groups))
        if not is_short(FULL) and any(map(is_short, groups)):
            self._unpin_passed_windows()
        return not any(map(is_short, groups))

    def _take_slices(self, budget: ChunkBudget) -> list[PrefillSlice]:
        slices = []
        for request in self.prefilling.in_order():
            start = request.table.filled
            wanted = start + min(request.unfilled, budget.room(start))
            if (end := self._cache.extend(request.table, wanted)) < wanted:
                self._unpin_passed_windows()
                end = self._cache.extend(request.table, wanted)
            if end > start:
                budget.spend(start, end - start)
                slices.append(PrefillSlice(request, start, end, is_last=end == len(request.tokens)))
        return slices

    def _unpin_passed_windows(self) -> None:
        self._batch.unpin_passed_windows()
        for request in self.prefilling:
            self._cache.insert(request.table)

    def _preempt_newest(self) -> None:
        if len(self.running) == 1:
            raise RuntimeError("A request does not fit the KV pools alone, so pages were lost.")
        self.preempt(max(self.running, key=lambda request: request.number))

    def preempt(self, request: Request) -> None:
        """For a row, only while parked."""
        self.release(request)
        request.retractions += 1
        self.waiting.add(request)
