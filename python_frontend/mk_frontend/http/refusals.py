"""Refuses a request in the format of its API, and in the words that agents look for."""

from http import HTTPStatus

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from mk_frontend.limits import MAX_TEXT_BYTES

ANTHROPIC_ROUTE = "/v1/messages"
LONGEST_MESSAGE = 1000
# Anthropic's names. OpenAI's clients go by the status alone.
ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_HUNG_UP = "Request is disconnected from the client side"  # SGLang's words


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


def check_text_size(*texts: str) -> int:
    """Returns their bytes. Tokenising a text far beyond any context would take gigabytes."""
    size = sum(map(len, texts))
    if size <= MAX_TEXT_BYTES:
        size = sum(len(text) if text.isascii() else len(text.encode()) for text in texts)
    if size > MAX_TEXT_BYTES:
        raise ContextOverflow(
            f"prompt is too long: at least {size} bytes > {MAX_TEXT_BYTES} maximum. "
            "The request exceeds the context window."
        )
    return size


def shortened(message: str) -> str:
    """A message may quote the client at any length."""
    if len(message) <= LONGEST_MESSAGE:
        return message
    return f"{message[: LONGEST_MESSAGE // 2]} ... {message[-LONGEST_MESSAGE // 2 :]}"


def line_for_the_log(message: str) -> str | None:
    """Keeps a client's text on one line. None if the client only hung up."""
    if _HUNG_UP in message:
        return None
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in shortened(message))


def error_response(route: str, status: int, message: str, code: str | None = None) -> JSONResponse:
    kind = ERROR_TYPES.get(status, "invalid_request_error")
    error = {"type": kind, "message": shortened(message)}
    if route.startswith(ANTHROPIC_ROUTE):
        return JSONResponse({"type": "error", "error": error}, status)
    return JSONResponse({"error": error | {"param": None, "code": code}}, status)


def status_and_message(error: ValueError | HTTPException) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    is_full = isinstance(error, QueueFull)
    return HTTPStatus.SERVICE_UNAVAILABLE if is_full else HTTPStatus.BAD_REQUEST, str(error)


def refusal_response(route: str, refusal: ValueError | HTTPException) -> JSONResponse:
    code = "context_length_exceeded" if isinstance(refusal, ContextOverflow) else None
    return error_response(route, *status_and_message(refusal), code)
