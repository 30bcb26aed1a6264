"""The endpoints. Each reads its request and builds its prompt in a thread, off the event loop."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from fastapi import FastAPI, Request
from fastapi.routing import APIRoute
from sglang.srt.entrypoints.openai.protocol import ModelCard
from sglang.srt.managers.io_struct import GenerateReqInput
from starlette.exceptions import HTTPException
from starlette.responses import Response

from mk_frontend.api import completions
from mk_frontend.api.chat_completions import request as chat_request
from mk_frontend.api.chat_completions.reply import ChatReply
from mk_frontend.api.fields import optional, required, string
from mk_frontend.api.generation import Reply, json_response, log_error, respond, whole_reply
from mk_frontend.api.messages import request as messages_request
from mk_frontend.api.messages.reply import MessagesReply
from mk_frontend.api.model import Model
from mk_frontend.api.responses import request as responses_request
from mk_frontend.api.responses.reply import ResponsesReply
from mk_frontend.api.responses.store import Store
from mk_frontend.api.tokenize import tokenize_chat
from mk_frontend.chat.conversation import Json
from mk_frontend.http.bodies import LimitedRequest
from mk_frontend.http.refusals import refusal_response
from mk_frontend.http.tokenize import tokenize

Endpoint = Callable[[Request], Awaitable[Response]]
AnyReply = TypeVar("AnyReply", bound=Reply)


class Api:
    def __init__(self, manager: Any, template_name: str | None, escapes: bool) -> None:
        self._manager = manager
        self._model = manager.tokenizer and Model(manager, template_name, escapes)
        self._store = Store(manager.server_args.enable_response_store)
        self._background: set[asyncio.Task[None]] = set()

    def install(self, app: FastAPI) -> None:
        """SGLang's routes stay behind ours, where they only describe the requests for /docs."""
        for method, path, endpoint in [
            ("POST", "/v1/chat/completions", self.chat_completions),
            ("POST", "/v1/messages", self.messages),
            ("POST", "/v1/responses", self.responses),
            ("POST", "/v1/completions", self.completions),
            ("POST", "/v1/messages/count_tokens", self.count_tokens),
            ("POST", "/tokenize", self.tokenize),
            ("POST", "/v1/tokenize", self.tokenize),
            ("GET", "/v1/models/{name:path}", self.retrieve_model),
            ("GET", "/v1/responses/{response_id}", self.retrieve_response),
            ("POST", "/v1/responses/{response_id}/cancel", self.cancel_response),
        ]:
            route = APIRoute(path, _refusing(endpoint), methods=[method], include_in_schema=False)
            app.router.routes.insert(0, route)

    @property
    def model(self) -> Model:
        if self._model is None:
            raise ValueError(
                "This route needs the tokenizer, which --skip-tokenizer-init leaves out."
            )
        return self._model

    async def chat_completions(self, http: Request) -> Response:
        def prepare(body: Json) -> tuple[GenerateReqInput, Reply]:
            request, turn = self.model.prepare(*chat_request.read_request(body))
            reply = ChatReply(turn, http.headers)
            request.return_prompt_token_ids = reply.needs_prompt_ids
            return request, reply

        return await respond(self._manager, *await self._prepared(http, prepare), http)

    async def messages(self, http: Request) -> Response:
        def prepare(body: Json) -> tuple[GenerateReqInput, Reply]:
            if required(body, "max_tokens", int) < 1:
                raise ValueError("max_tokens must be positive.")
            request, turn = self.model.prepare(*messages_request.read_request(body))
            return request, MessagesReply(turn)

        return await respond(self._manager, *await self._prepared(http, prepare), http)

    async def count_tokens(self, http: Request) -> Response:
        def count(body: Json) -> int:
            chat, _ = messages_request.read_request(body)
            return len(self.model.prompt(chat).ids)

        return json_response({"input_tokens": await asyncio.to_thread(count, await _body(http))})

    async def tokenize(self, http: Request) -> Response:
        if (body := await _body(http)).get("messages") is None:
            return await tokenize(body)
        context = self._manager.context_len
        return json_response(await asyncio.to_thread(tokenize_chat, body, self.model, context))

    async def completions(self, http: Request) -> Response:
        prepare = functools.partial(completions.prepare, model=self.model)
        return await respond(self._manager, *await self._prepared(http, prepare), http)

    async def responses(self, http: Request) -> Response:
        request, reply = await self._prepared(http, self._prepare_response)
        if not request.background:
            return await respond(self._manager, request, reply, http)

        async def run() -> None:
            if reply.response["status"] == "queued":
                reply.response["status"] = "in_progress"
                with contextlib.suppress(ValueError, HTTPException):  # The response records it.
                    await whole_reply(self._manager, request, reply, http)

        reply.response["status"] = "queued"
        self._background.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._background.discard)
        return json_response(reply.response)

    async def retrieve_model(self, http: Request) -> Response:
        """Every name is an alias of the one model."""
        name, context = self._manager.served_model_name, self._manager.context_len
        return json_response(ModelCard(id=name, root=name, max_model_len=context).model_dump())

    async def retrieve_response(self, http: Request) -> Response:
        stored = self._store.find(http.path_params["response_id"], "response_id")
        return json_response(stored.response)

    async def cancel_response(self, http: Request) -> Response:
        response = self._store.find(http.path_params["response_id"], "response_id").response
        if response["status"] in ("queued", "in_progress"):
            response["status"] = "cancelled"
            self._manager.abort_request(response["id"])
        return json_response(response)

    def _prepare_response(self, body: Json) -> tuple[GenerateReqInput, ResponsesReply]:
        is_stored = optional(body, "store", bool) is not False
        if in_background := bool(optional(body, "background", bool)):
            self._store.require("background")
            if not is_stored:
                raise ValueError("background=true requires store=true.")
        items = responses_request.input_items(body)
        if previous := string(body, "previous_response_id"):
            items = self._store.find(previous, "previous_response_id").history() + items
        chat, options, tools = responses_request.read_request(
            body, items, self.model.sampling_defaults
        )
        request, turn = self.model.prepare(chat, options)
        request.background = in_background and not options.stream
        reply = ResponsesReply(body, turn, tools)
        if is_stored:
            self._store.keep(reply.response, items)
        return request, reply

    async def _prepared(
        self, http: Request, prepare: Callable[[Json], tuple[GenerateReqInput, AnyReply]]
    ) -> tuple[GenerateReqInput, AnyReply]:
        body, received = await _body(http), time.perf_counter()
        log = self._manager.request_logger
        if log.log_requests and log.log_requests_level >= 2:
            await asyncio.to_thread(log.log_openai_received_request, body, http)
        request, reply = await asyncio.to_thread(prepare, body)
        request.received_time = received
        return request, reply


async def _body(http: Request) -> Json:
    # A browser lets any web page post the other content types here, without a CORS preflight.
    if http.headers.get("content-type", "").lower().partition(";")[0].strip() != "application/json":
        raise ValueError("The body must be sent with Content-Type: application/json.")
    return await LimitedRequest(http.scope, http.receive).json()


def _refusing(endpoint: Endpoint) -> Endpoint:
    async def answer(http: Request) -> Response:
        try:
            return await endpoint(http)
        except RecursionError:  # JSON inside a string is deeper than the body's limit knows.
            too_deep = ValueError("A call's arguments are nested too deeply.")
            return refusal_response(http.scope["path"], too_deep)
        except (ValueError, HTTPException) as error:
            log_error(error)
            return refusal_response(http.scope["path"], error)

    return answer
