"""Hangs up on a client that has stopped sending its request, or reading its answer.

Otherwise it would hold a descriptor and memory for ever, and keep a draining server from ending.
"""

import asyncio
import logging
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol

from mk_frontend.limits import STALLED_CLIENT_SECONDS

logger = logging.getLogger(__name__)

CHECKS_A_TIMEOUT = 12


class StallTimeoutProtocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    timeout: float = STALLED_CLIENT_SECONDS
    _stalled_checks = _unsent = 0
    _timer: asyncio.TimerHandle

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._check_progress()

    def connection_lost(self, error: Any) -> None:
        self._timer.cancel()
        super().connection_lost(error)

    def data_received(self, data: bytes) -> None:
        if self._awaits_request():
            self._stalled_checks = 0
        super().data_received(data)

    def resume_writing(self) -> None:
        self._stalled_checks = 0
        super().resume_writing()

    def shutdown(self) -> None:
        """A request that has not arrived whole is a new one, which a draining server refuses."""
        if self.cycle is not None and self.cycle.more_body and not self.cycle.response_started:
            self.transport.abort()
        else:
            super().shutdown()

    def _awaits_request(self) -> bool:
        """Between two requests, uvicorn's keep-alive timer runs instead."""
        is_open = self.cycle is None or self.cycle.more_body or self.cycle.response_complete
        return is_open and self.timeout_keep_alive_task is None

    def _check_progress(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        is_stalled = unsent == self._unsent if unsent else self._awaits_request()
        self._unsent = unsent
        self._stalled_checks = self._stalled_checks + 1 if is_stalled else 0
        self._timer = self.loop.call_later(self.timeout / CHECKS_A_TIMEOUT, self._check_progress)
        if self._stalled_checks > CHECKS_A_TIMEOUT:
            if self.cycle is not None:  # Browsers open spare connections, which they never use.
                verb = "read" if unsent else "sent"
                logger.warning(
                    "Hanging up on a client that %s nothing for %g s.", verb, self.timeout
                )
            self.transport.abort()  # `close` would wait to send the rest.
