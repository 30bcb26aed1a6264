"""The three ways in which a running server ends: SIGTERM, Ctrl-C and a fault."""

import asyncio
import faulthandler
import logging
import os
import signal
import sys
import threading
from http import HTTPStatus

import uvicorn
from sglang.srt.managers.io_struct import ContinueGenerationReqInput
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mk_frontend.supervisor.processes import Processes
from mk_frontend.supervisor.watchdog import SHOW_STACKS, TICK_SECONDS, Pulse

logger = logging.getLogger(__name__)

# How long errors may take to reach their clients, so that a stuck one cannot keep the server up.
LAST_ANSWERS_SECONDS = 10
# These routes wait for the scheduler, but not through a request that the manager can fail.
WAITING_ROUTES = frozenset({
    "/health", "/health_generate", "/server_info", "/get_server_info", "/flush_cache",
    "/pause_generation", "/continue_generation",
})  # fmt: skip


class Shutdown:
    def __init__(self, processes: Processes) -> None:
        self.has_begun = False
        self._processes = processes
        self._status = 0
        self._beats = 0
        self._abandoned = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop: asyncio.AbstractEventLoop | None = None
        processes.after_fault = self._abandon

    def run(self, server: uvicorn.Server) -> None:
        self._server = server
        server.run()

    def middleware(self, app: ASGIApp) -> ASGIApp:
        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "lifespan":
                self._take_over()
            if scope.get("path") in WAITING_ROUTES:
                await self._answer_unless_abandoned(app, scope, receive, send)
            else:
                await app(scope, receive, send)

        return answer

    def exit_status(self) -> int:
        """Also prints the cause of a fault, as the last line."""
        if self._processes.fault is None:
            return self._status
        print(f"Error: {self._processes.fault}", file=sys.stderr, flush=True)
        return 1

    def _take_over(self) -> None:
        """Runs in uvicorn's loop, and replaces the signal handlers that uvicorn has just set."""
        self._loop = loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._drain)
        loop.add_signal_handler(signal.SIGINT, self._interrupt)
        self._processes.manager.auto_create_handle_loop()
        faulthandler.enable()
        faulthandler.register(SHOW_STACKS)
        self._beat()
        self._processes.watchdog.pulses.append(
            Pulse("HTTP server", os.getpid(), lambda: self._beats)
        )
        if self._processes.fault is not None:
            self._abandon()

    def _beat(self) -> None:
        self._beats += 1
        asyncio.get_running_loop().call_later(2 * TICK_SECONDS, self._beat)

    def _drain(self) -> None:
        manager = self._processes.manager
        if not self.has_begun:
            open_requests = len(manager.rid_to_state)
            logger.warning("SIGTERM: stopping once %d open requests have ended.", open_requests)
            self._stop_listening()
            if manager.is_pause:
                resume = manager.continue_generation(ContinueGenerationReqInput())
                self._tasks.add(asyncio.create_task(resume))

    def _interrupt(self) -> None:
        self._status = 128 + signal.SIGINT
        self._processes.manager.fail_requests(
            HTTPStatus.SERVICE_UNAVAILABLE, "The server was stopped."
        )
        self._processes.kill()
        self._abandon()

    def _abandon(self) -> None:
        """Stops without draining. Any thread may call it."""
        timer = threading.Timer(LAST_ANSWERS_SECONDS, self._exit_now)
        timer.daemon = True
        timer.start()
        if self._loop is not None and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._abandoned.set)
            self._stop_listening()

    def _stop_listening(self) -> None:
        """uvicorn then returns once the last answer is sent."""
        self.has_begun = True
        self._server.should_exit = True

    def _exit_now(self) -> None:
        self._processes.folder.remove()
        os._exit(self.exit_status())

    async def _answer_unless_abandoned(
        self, app: ASGIApp, scope: Scope, receive: Receive, send: Send
    ) -> None:
        messages: list[Message] = []

        async def hold(message: Message) -> None:
            messages.append(message)

        answer = asyncio.ensure_future(app(scope, receive, hold))
        abandoned = asyncio.ensure_future(self._abandoned.wait())
        try:
            await asyncio.wait([answer, abandoned], return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                await Response(status_code=HTTPStatus.SERVICE_UNAVAILABLE)(scope, receive, send)
                return
            answer.result()
            for message in messages:
                await send(message)
        finally:
            answer.cancel()
            abandoned.cancel()
