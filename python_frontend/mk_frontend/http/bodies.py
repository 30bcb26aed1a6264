"""Reads JSON bodies within the limits, and says briefly which field is wrong in one."""

import contextlib
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from mk_frontend.http import parsing, validation
from mk_frontend.http.refusals import error_response
from mk_frontend.limits import MAX_BODY_BYTES

PROMPT_FIELDS = {
    "/generate": "input_ids",
    "/v1/completions": "prompt",
    "/v1/chat/completions": "input_ids",
    "/tokenize": "prompt",
    "/v1/tokenize": "prompt",
    "/detokenize": "tokens",
    "/v1/detokenize": "tokens",
}
ERRORS_SHOWN = 4
# What SGLang's validators raise when they use a field before its type is checked.
VALIDATOR_TRIPS = (AttributeError, LookupError, TypeError)
_SCOPE_KEY = "mk_frontend.body"

Validate = Callable[[dict[str, Any]], object]


class BadBody(HTTPException):
    """FastAPI hides the message of any other kind of error that reading a body raises."""


class LimitedRequest(Request):
    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            _check_length(int(self.headers.get("content-length", 0)))
            chunks, length = [], 0
            async for chunk in self.stream():
                _check_length(length := length + len(chunk))
                chunks.append(chunk)
            self._body = b"".join(chunks)
        return self._body

    async def json(self) -> Any:
        if _SCOPE_KEY not in self.scope:
            route = self.scope["path"]
            try:
                body = await parsing.parse(await self.body(), PROMPT_FIELDS.get(route))
                if route == "/generate":
                    validation.check_generate_body(body)
            except ValueError as error:
                raise BadBody(HTTPStatus.BAD_REQUEST, str(error)) from None
            self.scope[_SCOPE_KEY] = body
        return self.scope[_SCOPE_KEY]


def install_error_handlers(app: FastAPI) -> None:
    app.add_exception_handler(BadBody, _explain_bad_body)
    app.add_exception_handler(RequestValidationError, _explain_wrong_types)
    for kind in VALIDATOR_TRIPS:
        app.add_exception_handler(kind, _explain_tripped_validator)


def _check_length(length: int) -> None:
    if length > MAX_BODY_BYTES:
        message = f"The body is larger than {MAX_BODY_BYTES // 2**20} MiB."
        raise BadBody(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)


async def _explain_bad_body(request: Request, error: Any) -> Response:
    return error_response(request.scope["path"], error.status_code, error.detail)


async def _explain_wrong_types(request: Request, error: Any) -> Response:
    """SGLang's answer repeats the input for each error, and adds a line of its source."""
    if isinstance(error.body, bytes):
        message = "The body must be sent with Content-Type: application/json."
    else:
        # A union gives an error for each of its forms. The deepest is in the one that was meant.
        deepest = sorted(error.errors(), key=lambda each: -len(each["loc"]))[:ERRORS_SHOWN]
        message = "; ".join(dict.fromkeys(f"{_path(e['loc'])}: {e['msg']}" for e in deepest))
    return error_response(request.scope["path"], HTTPStatus.BAD_REQUEST, message)


def _path(location: Any) -> str:
    """Without the names of types, such as `list[int]`, that pydantic puts among the keys."""
    keys = [str(key) for key in location]
    plain = [k for k in keys if "[" not in k and not k[:1].isupper() and k not in ("str", "int")]
    return ".".join(plain[1:] or plain)


async def _explain_tripped_validator(request: Request, error: Exception) -> Response:
    body = request.scope.get(_SCOPE_KEY)
    field = getattr(request.scope.get("route"), "body_field", None)
    model: Any = field and field.field_info.annotation
    is_model = isinstance(model, type) and issubclass(model, BaseModel)
    if body is None or not is_model or not _trips(model.model_validate, body):
        raise error
    known = {name: body[name] for name in model.model_fields if name in body}
    message = name_the_culprit(model.model_validate, known)
    return error_response(request.scope["path"], HTTPStatus.BAD_REQUEST, message)


def name_the_culprit(validate: Validate, body: dict[str, Any]) -> str:
    """The refusal of a body that tripped a validator. Each field is tried by itself."""
    culprit = next((name for name in body if _trips(validate, {name: body[name]})), "The body")
    return f"{culprit} does not have the form that this route takes."


def _trips(validate: Validate, body: dict[str, Any]) -> bool:
    try:
        with contextlib.suppress(ValidationError):
            validate(body)
    except VALIDATOR_TRIPS:
        return True
    return False
