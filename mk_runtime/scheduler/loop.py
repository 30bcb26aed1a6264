"""Takes requests in, and alternates between chunks of prefill and the running decoder."""

import logging
from collections.abc import Callable, Sequence
from itertools import count

from mk_frontend.messages import Aborted, Failed, Generate, Output, Rejected, SchedulerStats
from mk_runtime.cache.block_tables import PagedCache
from mk_runtime.cache.groups import FULL
from mk_runtime.cache.host_tier import HostTier
from mk_runtime.decode.interface import Decoder
from mk_runtime.scheduler.admission import Admission
from mk_runtime.scheduler.prefill import Prefiller
from mk_runtime.scheduler.prefill_budget import PrefillPacer
from mk_runtime.scheduler.request import Detokenize, Request
from mk_runtime.scheduler.running_batch import RunningBatch
from mk_runtime.sizes import PAGE_TOKENS
from mk_runtime.speculative.lengths import DraftPolicy

log = logging.getLogger(__name__)

POLL_SECONDS = 0.005

Send = Callable[[Sequence[Output]], None]


class Scheduler:
    def __init__(
        self,
        cache: PagedCache,
        prefiller: Prefiller,
        decoder: Decoder,
        pacer: PrefillPacer,
        max_context: int,
        send: Send,
        text: Detokenize,
        max_rows: int,
        drafts: DraftPolicy | None = None,
        host: HostTier | None = None,
    ) -> None:
        self.max_context = min(max_context, cache.longest_sequence)
        self._cache, self._host = cache, host
        self._prefiller = prefiller
        self._pacer = pacer
        self._send = send
        self._text = text
        self._batch = RunningBatch(decoder, cache, self._mark_pending, drafts)
        self._admission = Admission(cache, host, self._batch, max_rows)
        self._open: dict[str, Request] = {}
        self._pending_output: dict[Request, None] = {}
        self._numbers = count()
        self._paused = False
        self.step_timer = self._batch.step_timer

    @property
    def idle(self) -> bool:
        return (self._paused or not self._open) and not (self._host and self._host.busy)

    def submit(self, params: Generate) -> None:
        needed = len(params.prompt) + min(params.max_new_tokens, 1)
        if needed > self.max_context:
            message = (
                f"The prompt is too long: this model's maximum context length is "
                f"{self.max_context} tokens, and the request needs {needed}."
            )
            self._send([Output(params.id, finish=Rejected(message))])
            return
        number, now = next(self._numbers), self._pacer.clock()
        try:
            request = Request(params, self.max_context, self._text, number, now)
        except Exception as error:  # It has touched nothing that other requests share.
            log.exception("Request %r could not be admitted.", params.id)
            self._send([Output(params.id, finish=Failed.to_start(error))])
            return
        self._open[params.id] = request
        self._admission.enqueue(request)

    def abort(self, request_id: str) -> None:
        """Does nothing to a request that has just ended by itself."""
        if (request := self._open.get(request_id)) is None:
            return
        request.finish = Aborted()
        self._mark_pending(request)
        if request in self._batch.requests:
            self._park()
        else:
            self._report()
            self._admission.release(request)

    def fail_all(self, reason: str) -> None:
        """Tell every client. The scheduler cannot go on afterwards."""
        for request in self._open.values():
            request.finish = request.finish or Failed(reason)
            self._mark_pending(request)
        self._report()

    def pause(self, retract: bool) -> None:
        self._paused = True
        self._park()
        for request in reversed(self._admission.running) if retract else ():
            self._admission.preempt(request)

    def unpause(self) -> None:
        self._paused = False

    def flush_cache(self) -> str | None:
        """Returns the reason if the cache cannot be emptied now."""
        if self._admission.running if self._paused else self._open:
            return f"The cache was not flushed, because {len(self._open)} requests are open."
        if self._host:
            self._host.flush()
        self._cache.flush()
        return None

    def stats(self) -> SchedulerStats:
        admission, batch = self._admission, self._batch
        row_steps = batch.tokens - batch.drafted_tokens
        return SchedulerStats(
            running=len(admission.prefilling) + len(batch.requests),
            waiting=len(admission.waiting) + len(admission.restoring),
            used_tokens=(self._cache.capacity[FULL] - self._cache.available()[FULL]) * PAGE_TOKENS,
            waiting_tokens=admission.waiting.tokens
            + sum(each.unfilled for each in admission.prefilling),
            host_hit_rate=admission.restored_tokens / max(admission.prompt_tokens, 1),
            accept_length=batch.tokens / row_steps if row_steps else None,
        )

    def step(self) -> None:
        """At most one chunk of prefill, then one batch of decoded tokens. Raises DeviceFault."""
        admission, decoding = self._admission, bool(self._batch.requests)
        if self._paused or not decoding:
            is_due = admission.has_work and not self._paused
            self._advance_copies(0 if is_due else POLL_SECONDS, early=not self._paused)
        if self._paused:
            return
        if admission.has_work and self._pacer.prefill_is_due(decoding):
            admission.admit(self._pacer.clock())
            self._prefill(decoding)
        if self._batch.parked:
            admission.make_room_to_decode()
            if not self._batch.requests:
                return
            self._batch.resume()
        self._batch.poll(POLL_SECONDS)
        self._report()
        self._advance_copies(0)  # While the device decodes, this work costs nothing.
        if self._batch.needs_park:
            self._park()

    def _advance_copies(self, timeout: float, early: bool = False) -> None:
        if self._host and self._host.advance(timeout, early):
            self._admission.stuck = False

    def _prefill(self, decoding: bool) -> None:
        budget = self._pacer.budget(decoding)
        slices = self._admission.plan_chunk(budget)
        if not slices:
            return
        self._park()
        began = self._pacer.clock()
        self._prefiller.run(slices, self._host.wait_for_late_layers if self._host else None)
        for part in slices:
            self._mark_pending(part.request)
        self._report()

        for part in slices:
            request = part.request
            if not request.non_finite:
                self._cache.advance(request.table, part.end)
            if request.finish is not None:
                self._retire(request)
            elif part.is_last:
                self._admission.start_decoding(request)
        self._pacer.record(budget, self._pacer.clock() - began, decoding)

    def _park(self) -> None:
        """Stop the decoder, and let go of the rows that have ended."""
        self._batch.park()
        self._report()
        for request in [each for each in self._batch.requests if each.finish is not None]:
            self._retire(request)

    def _retire(self, request: Request) -> None:
        if request.non_finite:
            self._prefiller.zero_pages(request.table)
        self._admission.release(request, keep_cached=not request.non_finite)

    def _mark_pending(self, request: Request) -> None:
        self._pending_output[request] = None

    def _report(self) -> None:
        outputs = [output for each in self._pending_output if (output := each.take_output())]
        self._pending_output.clear()
        for output in outputs:
            if output.finish is not None:
                del self._open[output.id]
        self._send(outputs)
