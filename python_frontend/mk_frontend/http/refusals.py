"""Refuses a request with an HTTP error, not inside a stream, and in the format of its API."""

import contextlib
from collections.abc import AsyncIterator, Iterator
from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mk_frontend.limits import MAX_PROMPT_CHARACTERS

ANTHROPIC_ROUTE = "/v1/messages"
ROUTES = (ANTHROPIC_ROUTE, "/v1/chat/completions", "/v1/completions", "/v1/responses", "/generate")
LONGEST_MESSAGE = 1000
# Anthropic's names. OpenAI's clients go by the status alone.
ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_SCOPE_KEY = "mk_frontend.outcome"
_REFUSED = "The request was refused before it began."


class ContextOverflow(ValueError):
    pass


class QueueFull(ValueError):
    pass


def check_context(prompt: int, max_tokens: int | None, context: int) -> None:
    """Clients search the message for Anthropic's or OpenAI's sentence, so it holds both."""
    if prompt >= context:
        cause = f"prompt is too long: {prompt} tokens > {context - 1} maximum"
    elif max_tokens is not None and prompt + max_tokens > context:
        total = f"{prompt} + {max_tokens} > {context}"
        cause = f"input length and `max_tokens` exceed context limit: {total}"
    else:
        return
    raise ContextOverflow(
        f"{cause}. This model's maximum context length is {context} tokens, "
        "and the request exceeds the context window."
    )


def check_text_length(characters: int) -> None:
    """Counting the tokens of a text far beyond any context would take a minute and gigabytes."""
    if characters > MAX_PROMPT_CHARACTERS:
        raise ContextOverflow(
            f"prompt is too long: {characters} characters > {MAX_PROMPT_CHARACTERS} maximum. "
            "The request exceeds the context window."
        )


class Outcome:
    """Whether a request gave an output, or was refused before it did."""

    def __init__(self, most_open: int | None = None) -> None:
        self.most_open = most_open
        """The sequences that may run and wait. None for `Engine` and for health checks."""
        self.accepted = False
        self.refusal: ValueError | HTTPException | None = None

    @contextlib.contextmanager
    def noting_refusal(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, HTTPException) as error:
            if not self.accepted:
                self.refusal = error
                error.add_note(_REFUSED)
            raise

    async def follow(self, outputs: Any) -> AsyncIterator[Any]:
        async with contextlib.aclosing(outputs):
            with self.noting_refusal():
                async for output in outputs:
                    self.accepted = True
                    yield output


def is_refusal(error: BaseException | None) -> bool:
    return _REFUSED in getattr(error, "__notes__", ())


def outcome_of(request: Any) -> Outcome:
    return getattr(request, "scope", {}).get(_SCOPE_KEY) or Outcome()


class RefuseBeforeStreaming:
    """Holds a response back until its request has been accepted or refused.

    On /generate, /v1/messages and /v1/responses, SGLang opens the stream before it checks anything.
    """

    def __init__(self, app: ASGIApp, most_open: int) -> None:
        self._app = app
        self._most_open = most_open

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") not in ROUTES:
            await self._app(scope, receive, send)
            return
        outcome = scope[_SCOPE_KEY] = Outcome(self._most_open)
        held: list[Message] = []

        async def send_once_decided(message: Message) -> None:
            held.append(message)
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            if outcome.refusal is not None:
                if is_last:
                    await _response(scope["path"], outcome.refusal)(scope, receive, send)
            elif outcome.accepted or is_last:
                while held:
                    await send(held.pop(0))

        try:
            await self._app(scope, receive, send_once_decided)
        finally:
            # The error's traceback refers to this frame, and that cycle would keep the body alive.
            outcome.refusal = None


def shortened(message: str) -> str:
    """A message may quote the client at any length."""
    if len(message) <= LONGEST_MESSAGE:
        return message
    return f"{message[: LONGEST_MESSAGE // 2]} ... {message[-LONGEST_MESSAGE // 2 :]}"


def error_response(route: str, status: int, message: str, code: str | None = None) -> JSONResponse:
    kind = ERROR_TYPES.get(status, "invalid_request_error")
    error = {"type": kind, "message": shortened(message)}
    if route.startswith(ANTHROPIC_ROUTE):
        return JSONResponse({"type": "error", "error": error}, status)
    return JSONResponse({"error": error | {"param": None, "code": code}}, status)


def _response(route: str, refusal: ValueError | HTTPException) -> JSONResponse:
    if isinstance(refusal, HTTPException):
        return error_response(route, refusal.status_code, refusal.detail)
    if isinstance(refusal, QueueFull):
        return error_response(route, HTTPStatus.SERVICE_UNAVAILABLE, str(refusal))
    code = "context_length_exceeded" if isinstance(refusal, ContextOverflow) else None
    return error_response(route, HTTPStatus.BAD_REQUEST, str(refusal), code)
