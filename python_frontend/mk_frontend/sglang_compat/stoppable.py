"""A tokenizer manager that can fail its open requests by itself, when no scheduler is left to."""

import asyncio
import logging
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from fastapi import HTTPException
from sglang.srt.managers import io_struct as io
from sglang.srt.utils import get_or_create_event_loop

from mk_frontend.errors import one_sentence
from mk_frontend.sglang_compat.manager import CheckedManager

logger = logging.getLogger(__name__)

_ANSWERED_BY_FAILING = (
    io.AbortReq,
    io.TokenizedGenerateReqInput,
    io.BatchTokenizedGenerateReqInput,
)


class StoppableManager(CheckedManager):
    event_loop: asyncio.AbstractEventLoop | None
    on_fault: Callable[[str], None]
    _failure: dict[str, Any] | None = None

    def auto_create_handle_loop(self) -> None:
        """SGLang's own also takes over signals, and kills the whole program after a fault."""
        if self.event_loop is None:
            self.event_loop = loop = get_or_create_event_loop()
            self.asyncio_tasks.add(loop.create_task(self._handle_outputs()))

    def fail_requests(self, status: HTTPStatus, message: str) -> None:
        """Fails the open requests and all later ones. Any thread may call it."""
        if self._failure is None:
            self._failure = {"type": "abort", "status_code": status, "message": message}
            if self.event_loop is not None and not self.event_loop.is_closed():
                asyncio.run_coroutine_threadsafe(self._fail_open_requests(), self.event_loop)

    async def _handle_outputs(self) -> None:
        try:
            await self.handle_loop()
        except Exception as error:
            logger.exception("The tokenizer failed.")
            self.on_fault(one_sentence(error, "The tokenizer failed"))

    async def _fail_open_requests(self) -> None:
        for task in self.asyncio_tasks:
            task.cancel()
        for rid in [rid for rid, state in self.rid_to_state.items() if state.dispatched]:
            self._fail(rid)
        async with self.is_pause_cond:
            self.is_pause = False
            self.is_pause_cond.notify_all()

    def _fail(self, rid: str) -> None:
        if (state := self.rid_to_state.get(rid)) is not None and not state.finished:
            self._handle_abort_req(io.AbortReq(rid=rid, finished_reason=self._failure))
            self.rid_to_state[rid] = state  # Its request may not have begun to wait for it yet.

    def _wait_one_response(self, obj: Any, request: Any = None) -> Any:
        if self._failure is not None:
            self._fail(obj.rid)
        return super()._wait_one_response(obj, request)

    def _dispatch_to_scheduler(self, obj: Any) -> None:
        if self._failure is None:
            super()._dispatch_to_scheduler(obj)
        elif not isinstance(obj, _ANSWERED_BY_FAILING):
            raise HTTPException(self._failure["status_code"], self._failure["message"])
