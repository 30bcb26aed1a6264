"""Hangs up on a client that has stopped reading, whose unsent output would otherwise pile up."""

import asyncio
import logging
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol

from mk_frontend.limits import STALLED_CLIENT_SECONDS

logger = logging.getLogger(__name__)


class StallTimeoutProtocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """The event loop pauses a protocol only when the socket is full, so readers pay nothing."""

    timeout: float = STALLED_CLIENT_SECONDS
    _deadline: asyncio.TimerHandle | None = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect_progress()

    def resume_writing(self) -> None:
        self._stop_waiting()
        super().resume_writing()

    def connection_lost(self, error: Any) -> None:
        self._stop_waiting()
        super().connection_lost(error)

    def _expect_progress(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        self._deadline = self.loop.call_later(self.timeout, self._hang_up_if_stalled, unsent)

    def _hang_up_if_stalled(self, unsent_before: int) -> None:
        if self.transport.get_write_buffer_size() < unsent_before:
            self._expect_progress()
        else:
            logger.warning("Hanging up on a client that read nothing for %g s.", self.timeout)
            self.transport.abort()  # `close` would wait to send the rest.

    def _stop_waiting(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
