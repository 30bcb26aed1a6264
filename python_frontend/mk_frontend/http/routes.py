"""Which of SGLang's HTTP routes we serve, and those that we serve in our own way."""

import asyncio
import functools
from http import HTTPStatus
from typing import Annotated, Any

from fastapi import Body, Request
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.openapi.utils import get_openapi
from fastapi.responses import JSONResponse, Response
from sglang.srt.entrypoints import http_server
from sglang.srt.entrypoints.api_contract import generate_contract_error
from sglang.srt.managers.io_struct import AbortReq, GenerateReqInput
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from mk_frontend.http.refusals import error_response

SERVED = frozenset({
    "/generate", "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages",
    "/v1/messages/count_tokens", "/tokenize", "/v1/tokenize", "/detokenize", "/v1/detokenize",
    "/health", "/health_generate", "/ready", "/ping", "/v1/models", "/v1/loads", "/model_info",
    "/get_model_info", "/server_info", "/get_server_info", "/abort_request", "/flush_cache",
    "/freeze_gc", "/pause_generation", "/continue_generation", "/metrics", "/docs",
    "/openapi.json",
})  # fmt: skip
SERVED_BELOW = ("/v1/models/", "/v1/responses/")
LARGE_BODY_BYTES = 2**15
METHODS = ("GET", "HEAD", "OPTIONS", "POST", "PUT")


async def generate(obj: GenerateReqInput, request: Request) -> Response:
    """Generate from text or token ids, as in SGLang."""
    body, is_large = await request.json(), len(await request.body()) > LARGE_BODY_BYTES
    message = await asyncio.to_thread(_contract_error, body) if is_large else _contract_error(body)
    if message is not None:
        return error_response("/generate", HTTPStatus.BAD_REQUEST, message)
    # Both go into the metrics, where a label that Prometheus does not expect ends the server.
    obj.custom_labels = obj.received_time = None
    return await http_server.serve_generate_request(obj, request)


def _contract_error(body: dict[str, Any]) -> str | None:
    # The schema would check each id in Python, which is slow, and `parsing` has checked them.
    body = {name: value for name, value in body.items() if name != "input_ids"}
    error = generate_contract_error(body)
    return error and f"{_mistyped_field(body)}: {error}"


def _mistyped_field(body: dict[str, Any]) -> str:
    """SGLang's schema says what is wrong with a value, but not whose it is."""
    sampling = body.get("sampling_params")
    for entry in sampling if isinstance(sampling, list) else [sampling]:
        for name, value in entry.items() if isinstance(entry, dict) else ():
            if generate_contract_error({"sampling_params": {name: value}}):
                return f"sampling_params.{name}"
    return next((name for name in body if generate_contract_error({name: body[name]})), "body")


async def abort_request(obj: Annotated[AbortReq, Body()]) -> Response:
    """`rid` is a prefix, so that it also names the parts of a batch."""
    if not obj.rid and not obj.abort_all:
        return error_response(
            "/abort_request", HTTPStatus.BAD_REQUEST, "Give a rid, or set abort_all."
        )
    manager = http_server.get_global_state().tokenizer_manager
    for rid in list(manager.rid_to_state):
        if obj.abort_all or rid.startswith(obj.rid):
            manager.abort_request(rid)
    return Response()


async def docs() -> Response:
    return get_swagger_ui_html(openapi_url="openapi.json", title="mk_runtime")


@functools.cache
def openapi() -> Response:
    """Not a coroutine, so that FastAPI runs it in a thread."""
    # An included router has no path of its own, so its routes are left out afterwards.
    routes = [r for r in http_server.app.routes if not hasattr(r, "path") or is_served(r.path)]
    schema = get_openapi(title="mk_runtime", version="1", routes=routes)
    schema["paths"] = {path: item for path, item in schema["paths"].items() if is_served(path)}
    return JSONResponse(schema)


def is_served(path: str) -> bool:
    return path in SERVED or path.startswith(SERVED_BELOW)


class RefuseOtherRoutes:
    """Answers before the body is read, so nothing that it names is opened or unpickled."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and (refusal := _refusal(scope)) is not None:
            await refusal(scope, receive, send)
        else:
            await self._app(scope, receive, send)


def _refusal(scope: Scope) -> Response | None:
    """SGLang's metrics would keep a label for each odd method, and each path that no route has."""
    path, method = scope["path"], scope.get("method")
    if not is_served(path):
        return error_response(path, HTTPStatus.NOT_FOUND, f"This server does not support {path}.")
    if method == "OPTIONS" and path not in SERVED:  # The answer is the same for every path.
        scope["path"] = "/v1/models"
    elif method not in METHODS or not (path in SERVED or _has_route(scope)):
        return error_response(path, HTTPStatus.METHOD_NOT_ALLOWED, f"{path} takes no {method}.")
    return None


def _has_route(scope: Scope) -> bool:
    return any(route.matches(scope)[0] is Match.FULL for route in http_server.app.routes)
