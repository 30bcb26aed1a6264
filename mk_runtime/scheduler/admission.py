"""Which requests hold pages: admission, the pages of a chunk, preemption and release."""

import math

from mk_runtime.cache.block_tables import BlockTable, PagedCache
from mk_runtime.cache.groups import FULL
from mk_runtime.cache.host_tier import HostTier
from mk_runtime.scheduler.prefill import PrefillSlice
from mk_runtime.scheduler.prefill_budget import ChunkBudget
from mk_runtime.scheduler.queues import Leader, PrefillQueue, WaitingQueue, is_overdue
from mk_runtime.scheduler.request import Request
from mk_runtime.scheduler.running_batch import RunningBatch, granted_length
from mk_runtime.sizes import PAGE_TOKENS

# A request that waits for pages may be passed only by one that is this many times shorter.
# Otherwise the conversations that are on the device could keep it to themselves.
PASSING_RATIO = 4
# How many conversations may come back from the host while every row is still taken.
RESTORES_AHEAD = 2
# A long conversation is dear to preempt, so admission leaves it room to grow by this share.
HEADROOM = 1 / 32


class Admission:
    """A request goes from `waiting` through `restoring` and `prefilling` into the batch.

    Preemption takes the newest request. Every request fits the pools by itself, so the oldest one
    always finishes and the queue cannot stall.
    """

    def __init__(
        self, cache: PagedCache, host: HostTier | None, batch: RunningBatch, max_running: int
    ) -> None:
        self.waiting = WaitingQueue(self._cached_tokens)
        self.restoring: list[Request] = []
        """They hold pages, and wait for their prefix to come from the host and for a row."""
        self.prefilling = PrefillQueue()
        self.stuck = False
        """Nothing can be prefilled until a request arrives or leaves, or a copy ends."""
        self.prompt_tokens = self.restored_tokens = 0
        """Of all requests so far."""
        self._cache, self._host, self._batch = cache, host, batch
        self._max_running = max_running

    @property
    def running(self) -> list[Request]:
        """Every request that holds pages."""
        return [*self.restoring, *self.prefilling, *self._batch.requests]

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.restoring or self.prefilling) and not self.stuck

    def enqueue(self, request: Request) -> None:
        self.waiting.add(request)
        self.stuck = False

    def admit(self, now: float) -> None:
        """Give pages to the requests that fit. The decoder may be running."""
        for request in list(self.restoring):
            has_row = len(self.prefilling) + len(self._batch.requests) < self._max_running
            if has_row and not self._is_being_copied(request):
                self.restoring.remove(request)
                self.prefilling[request] = 0
        self.waiting.wake(self._has_cached)
        while self._admit_front(now):
            pass

    def plan_chunk(self, budget: ChunkBudget) -> list[PrefillSlice]:
        """Take the pages of the next chunk. The decoder may be running."""
        slices = self._take_slices(budget)
        while not slices and self.prefilling and not self._batch.requests:
            self._free_some_pages()
            slices = self._take_slices(budget)
        self.prefilling.record_chunk([part.request for part in slices])
        self.stuck = not slices and bool(self._batch.requests or self._is_copying)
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
            self._free_some_pages()

    def release(self, request: Request, keep_cached: bool = True) -> None:
        """Take a request off its list and give back its pages. For a row, only while parked."""
        self.stuck = False
        if request in self.waiting:
            self.waiting.remove(request)
            return
        if self.prefilling.pop(request, None) is None:
            (self.restoring if request in self.restoring else self._batch.requests).remove(request)
        if self._host and self._is_being_copied(request):
            self._host.abandon(request.table)
        else:
            (self._cache.release if keep_cached else self._cache.discard)(request.table)

    def preempt(self, request: Request) -> None:
        """For a row, only while parked."""
        self.release(request)
        request.retractions += 1
        self.waiting.add(request)

    @property
    def _is_copying(self) -> bool:
        return self._host is not None and self._host.busy

    def _is_being_copied(self, request: Request) -> bool:
        return self._host is not None and self._host.is_restoring(request.table)

    def _cached_tokens(self, request: Request) -> int:
        tiers = [self._cache, self._host.cache] if self._host else [self._cache]
        return max(tier.cached(request.history, request.reusable) for tier in tiers)

    def _admit_front(self, now: float) -> bool:
        """Returns whether to go on, because requests were set aside and others have moved up."""
        most = self._max_running + (RESTORES_AHEAD if self._host else 0)
        longest, moved = math.inf, False
        for request in self.waiting.in_order(now) if len(self.running) < most else ():
            if len(request.tokens) > longest:
                continue
            table = self._cache.acquire(request.history, request.reusable)
            if leader := self._leader(request, table):
                self._cache.discard(table)
                self.waiting.set_aside(request, leader)
                moved = True
            elif not self._try_to_admit(request, table):
                if is_overdue(request, now) or len(self.running) >= self._max_running:
                    return False
                longest = len(request.tokens) / PASSING_RATIO
            elif len(self.running) == most:
                return False
        return moved

    def _try_to_admit(self, request: Request, table: BlockTable) -> bool:
        if self._host and (source := self._host.find(table, request.reusable)):
            self._cache.discard(table)
            table = self._cache.acquire_for_copy(table.history, source.length, source.window_start)
            if self._fits(request, table) and self._cache.has_room(table, source.length):
                self._enter(request, table, cached=source.length * PAGE_TOKENS)
                self._host.restore(source, table)
                self.restoring.append(request)
                return True
            source.unpin()
            self._cache.discard(table)
            if not self._is_alone:
                return False
            table = self._cache.acquire(request.history, request.reusable)
        if len(self.running) >= self._max_running or not self._fits(request, table):
            self._cache.discard(table)
            return False
        self._enter(request, table, cached=table.filled)
        self.prefilling[request] = 0
        return True

    def _enter(self, request: Request, table: BlockTable, cached: int) -> None:
        self._cache.reserve(table, len(request.tokens))
        self._cache.start(table, cached)
        request.table = table
        if not request.retractions:
            request.cached_tokens, request.restored_tokens = cached, cached - table.filled
            self.prompt_tokens += len(request.tokens)
            self.restored_tokens += request.restored_tokens
        self.waiting.remove(request)

    def _leader(self, request: Request, table: BlockTable) -> Leader | None:
        """A request whose prompt or system prompt this one begins with, and which is not cached."""
        for other in [*self.restoring, *self.prefilling] if self._cache.reuse else ():
            for pages in len(other.tokens) // PAGE_TOKENS - 1, other.history.system_pages:
                would_help = table.shared < pages <= request.reusable // PAGE_TOKENS
                is_coming = would_help and not self._has_cached(other, pages)
                if is_coming and other.history.prefix(pages) == request.history.prefix(pages):
                    return other, pages
        return None

    def _has_cached(self, leader: Request, pages: int) -> bool:
        """Also once the leader has left, since it then adds nothing more."""
        is_filling = leader in self.prefilling or leader in self.restoring
        return not is_filling or (
            pages <= leader.table.shared and not self._is_being_copied(leader)
        )

    @property
    def _is_alone(self) -> bool:
        return not self.running and not self._is_copying

    def _fits(self, request: Request, table: BlockTable) -> bool:
        """Counts each request's tokens so far and some headroom, never its `max_new_tokens`."""
        claims = [(table, request), *((other.table, other) for other in self.running)]

        def is_short(group: int) -> bool:
            demands = (self._cache.demand(held, _claimed_length(by), group) for held, by in claims)
            return sum(demands) > self._cache.available()[group]

        groups = range(len(self._cache.groups))
        if not is_short(FULL) and any(map(is_short, groups)):
            self._unpin_passed_windows()
        return self._is_alone or (self._cache.can_start() and not any(map(is_short, groups)))

    def _take_slices(self, budget: ChunkBudget) -> list[PrefillSlice]:
        slices = []
        for request in self.prefilling.in_order():
            start = request.table.filled
            wanted = start + min(request.unfilled, budget.room(start))
            if wanted < len(request.tokens):
                wanted = self._cache.chunk_end(start, wanted)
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

    def _free_some_pages(self) -> None:
        """Copies pin pages only for a moment, so nobody is preempted while there is one."""
        if self._host and self._host.busy:
            self._host.advance(timeout=None)
            self.stuck = False
        elif len(self.running) == 1:
            raise RuntimeError("A request does not fit the KV pools alone, so pages were lost.")
        else:
            self.preempt(max(self.restoring or self.running, key=lambda request: request.number))


def _claimed_length(request: Request) -> int:
    grown = request.history.prompt_length + int(request.history.prompt_length * HEADROOM)
    return max(granted_length(request), min(grown, request.final_length))
