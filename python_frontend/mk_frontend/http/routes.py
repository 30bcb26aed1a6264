"""Which of SGLang's HTTP routes we serve, and those that we serve in our own way."""

from http import HTTPStatus
from typing import Annotated, Any

from fastapi import Body, Request
from fastapi.responses import Response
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
    "/freeze_gc", "/pause_generation", "/continue_generation", "/metrics",
})  # fmt: skip
SERVED_BELOW = ("/v1/models/", "/v1/responses/")
METHODS = ("GET", "HEAD", "OPTIONS", "POST", "PUT")


async def generate(obj: GenerateReqInput, request: Request) -> Response:
    # The schema would check each id in Python, which is slow, and `bodies` has checked them.
    body = {name: value for name, value in (await request.json()).items() if name != "input_ids"}
    if (error := generate_contract_error(body)) is not None:
        message = f"{_mistyped_field(body)}: {error}"
        return error_response("/generate", HTTPStatus.BAD_REQUEST, message)
    # Both go into the metrics, where a label that Prometheus does not expect ends the server.
    obj.custom_labels = obj.received_time = None
    return await http_server.serve_generate_request(obj, request)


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
    if path not in SERVED and not path.startswith(SERVED_BELOW):
        return error_response(path, HTTPStatus.NOT_FOUND, f"This server does not support {path}.")
    if method == "OPTIONS" and path not in SERVED:  # The answer is the same for every path.
        scope["path"] = "/v1/models"
    elif method not in METHODS or not (path in SERVED or _has_route(scope)):
        return error_response(path, HTTPStatus.METHOD_NOT_ALLOWED, f"{path} takes no {method}.")
    return None


def _has_route(scope: Scope) -> bool:
    return any(route.matches(scope)[0] is Match.FULL for route in http_server.app.routes)
