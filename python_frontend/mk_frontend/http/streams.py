"""Holds a stream back until its request is accepted, and then pings whenever it is silent."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mk_frontend.http.refusals import ANTHROPIC_ROUTE, refusal_response
from mk_frontend.limits import PING_SECONDS

ROUTES = (ANTHROPIC_ROUTE, "/v1/chat/completions", "/v1/completions", "/v1/responses", "/generate")
_SCOPE_KEY = "mk_frontend.outcome"


class Outcome:
    """A request is accepted once it has passed every check that can give a 400."""

    def __init__(self, most_open: int | None = None) -> None:
        self.most_open = most_open
        """The sequences that may run and wait. None for `Engine` and for health checks."""
        self.unchecked = 0
        """The request's sequences that have a check ahead of them."""
        self.accepted = asyncio.Event()
        self.refusal: ValueError | HTTPException | None = None
        # An empty event, since SGLang's own clients of /generate take a comment for JSON.
        self.ping: Callable[[], bytes] = lambda: b"\n\n"

    def accept_sequence(self) -> None:
        self.unchecked -= 1
        if not self.unchecked:
            self.accepted.set()

    @contextlib.contextmanager
    def noting_refusal(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, HTTPException) as error:
            if not self.accepted.is_set():
                self.refusal = error
            raise

    async def follow(
        self, check: Callable[[], Awaitable[None]], outputs: Any
    ) -> AsyncIterator[Any]:
        async with contextlib.aclosing(outputs):
            with self.noting_refusal():
                await check()
                async for output in outputs:
                    self.accepted.set()
                    yield output


def outcome_of(request: Any) -> Outcome:
    return getattr(request, "scope", {}).get(_SCOPE_KEY) or Outcome()


class RefuseBeforeStreaming:
    """A route opens its stream before the manager has checked anything."""

    def __init__(self, app: ASGIApp, most_open: int) -> None:
        self._app = app
        self._most_open = most_open

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") not in ROUTES:
            await self._app(scope, receive, send)
            return
        outcome = scope[_SCOPE_KEY] = Outcome(self._most_open)
        response = _HeldResponse(outcome, scope, receive, send)
        try:
            await self._app(scope, receive, response.send)
        finally:
            response.stop_pinging()
            # These refer back to the request, and such a cycle would keep its body alive.
            outcome.refusal, outcome.ping = None, bytes


class _HeldResponse:
    def __init__(self, outcome: Outcome, scope: Scope, receive: Receive, send: Send) -> None:
        self._outcome = outcome
        self._scope, self._receive, self._send = scope, receive, send
        self._held: list[Message] = []
        self._sending = asyncio.Lock()
        self._last_sent = 0.0
        self._pinging: asyncio.Task[None] | None = None

    async def send(self, message: Message) -> None:
        self._held.append(message)
        is_last = message["type"] == "http.response.body" and not message.get("more_body")
        if message["type"] == "http.response.start" and _is_stream(message):
            self._pinging = asyncio.create_task(self._keep_alive())
        if self._outcome.refusal is not None:
            if is_last:
                refusal = refusal_response(self._scope["path"], self._outcome.refusal)
                await refusal(self._scope, self._receive, self._send)
        elif is_last or self._outcome.accepted.is_set():
            await self._flush(is_last)

    def stop_pinging(self) -> None:
        if self._pinging is not None:
            self._pinging.cancel()

    async def _flush(self, is_last: bool = False) -> None:
        async with self._sending:
            if is_last:
                self.stop_pinging()
            while self._held:
                await self._send(self._held.pop(0))
                self._last_sent = time.monotonic()

    async def _keep_alive(self) -> None:
        await self._outcome.accepted.wait()
        while True:
            await self._flush()
            await asyncio.sleep(self._last_sent + PING_SECONDS - time.monotonic())
            if time.monotonic() >= self._last_sent + PING_SECONDS and not self._sending.locked():
                ping = self._outcome.ping()
                self._held.append({"type": "http.response.body", "body": ping, "more_body": True})


def _is_stream(start: Message) -> bool:
    return dict(start["headers"]).get(b"content-type", b"").startswith(b"text/event-stream")
