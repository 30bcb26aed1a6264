"""The requests that are being decoded, and the hand-over of their pages to the decoder."""

from collections.abc import Callable

from mk_runtime.cache.block_tables import PagedCache
from mk_runtime.cache.groups import FULL
from mk_runtime.cache.sizing import PAGES_AHEAD
from mk_runtime.decode.interface import Decoder, Emitted, Row
from mk_runtime.errors import DeviceFault
from mk_runtime.scheduler.request import Request
from mk_runtime.scheduler.step_timer import StepTimer
from mk_runtime.sizes import PAGE_TOKENS
from mk_runtime.speculative.lengths import DraftPolicy, DraftStats

# A stuck device does not stop the scheduler's heartbeat, so it needs a timeout of its own.
STALL_SECONDS = 30


def granted_length(request: Request) -> int:
    """The positions that a decoding request should have pages for."""
    pages = len(request.tokens) // PAGE_TOKENS + 1 + PAGES_AHEAD
    return min(pages * PAGE_TOKENS, request.final_length)


class RunningBatch:
    """`requests` may change only while the decoder is parked."""

    def __init__(
        self,
        decoder: Decoder,
        cache: PagedCache,
        on_token: Callable[[Request], None],
        drafts: DraftPolicy | None,
    ) -> None:
        self.requests: list[Request] = []
        self.parked = True
        self.needs_park = False
        """A row has ended or must change, or the batch is waiting for a page while none is free."""
        self.step_timer = StepTimer()
        self.tokens = self.drafted_tokens = 0
        """Since the start: all that were decoded, and those that accepted drafts added."""
        self._decoder = decoder
        self._cache = cache
        self._on_token = on_token
        self._waited = 0.0
        self._drafts = drafts
        self._draft_limits: list[int] = []

    def take_next_pages(self) -> bool:
        """Whether every row has a page for its next step."""
        return all(
            self._cache.extend(request.table, len(request.tokens)) == len(request.tokens)
            for request in self.requests
        )

    def resume(self) -> None:
        """After `take_next_pages` has succeeded."""
        for request in self.requests:
            self._cache.extend(request.table, granted_length(request))
        self._decoder.resume([_row(request, self._drafts) for request in self.requests])
        self.parked = False
        self._waited = 0.0
        for row in range(len(self.requests)):
            self._send_mask(row)
        self._draft_limits = [0] * len(self.requests)
        self._limit_drafts()
        self.step_timer.start(self.requests)

    def poll(self, timeout: float) -> None:
        emitted = self._decoder.poll(timeout)
        self._waited = 0.0 if emitted else self._waited + timeout
        if self._waited > STALL_SECONDS:
            raise DeviceFault(f"The decoder gave no token for {STALL_SECONDS} s.")
        self._absorb(emitted)

    def park(self) -> None:
        if not self.parked:
            self.parked = True
            self._absorb(self._decoder.park())
            self.step_timer.stop()
        self.needs_park = False

    def unpin_passed_windows(self) -> None:
        """Unpin the window at the end of each prompt, where that is safe without parking."""
        for request in self.requests:
            if request.finish is None:
                self._cache.insert_in_place(request.table)

    def _absorb(self, emitted: Emitted) -> None:
        on_new_page = []
        for row, sampled in emitted:
            request = self.requests[row]
            had_ended = request.finish is not None
            request.accept(sampled)
            if had_ended:
                continue
            self._send_mask(row)
            if self._drafts:
                if self._drafts.note(request.draft_stats, sampled, len(request.tokens)):
                    self.needs_park = True
                self.tokens += 1
                self.drafted_tokens += sampled.draft_index > 0
            self._on_token(request)
            self._cache.advance(request.table, len(request.tokens) - 1)
            if request.finish is not None:
                self.needs_park = True
            elif request.table.filled % PAGE_TOKENS == 0:
                on_new_page.append(row)
        if emitted and not self.parked:
            for row in on_new_page:
                self._grant(row)
            self._limit_drafts()

    def _limit_drafts(self) -> None:
        if self._drafts is None:
            return
        records = [r.draft_stats if self._may_draft(r) else DraftStats() for r in self.requests]
        contexts = [len(request.tokens) for request in self.requests]
        for row, length in enumerate(self._drafts.lengths(records, contexts)):
            if length != self._draft_limits[row] and self._may_draft(self.requests[row]):
                self._draft_limits[row] = length
                self._decoder.limit_draft(row, length)

    def _may_draft(self, request: Request) -> bool:
        assert self._drafts
        return self._drafts.drafts_with_grammars or not request.params.constraint

    def _send_mask(self, row: int) -> None:
        request = self.requests[row]
        if request.params.constraint and request.finish is None and not self.parked:
            self._decoder.allow(row, request.mask)

    def _grant(self, row: int) -> None:
        request = self.requests[row]
        if request.finish is not None:
            return
        table, wanted = request.table, granted_length(request)
        had = len(table.pages[FULL])
        covered = self._cache.extend(table, wanted)
        if covered < wanted and self._cache.available()[FULL]:  # So the sliding pool is short.
            self.unpin_passed_windows()
            covered = self._cache.extend(table, wanted)
        if len(table.pages[FULL]) > had:
            self._decoder.grant(row, [pages[had:] for pages in table.pages])
        if covered <= table.filled:
            self.needs_park = True


def _row(request: Request, drafts: DraftPolicy | None) -> Row:
    return Row(
        token=request.tokens[-1],
        position=len(request.tokens) - 1,
        remaining=request.final_length - len(request.tokens),
        stop_tokens=request.params.stop_tokens,
        sampling=request.sampling,
        pages=request.table.pages,
        state=request.table.state,
        penalties=request.penalties,
        masked=request.params.constraint is not None,
        history=request.tokens if drafts else None,
        uses_draft_model=drafts is not None and drafts.uses_model(request.draft_stats),
    )
