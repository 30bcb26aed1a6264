"""Sends a request to SGLang's manager, and answers with what a `Reply` makes of its outputs."""

import asyncio
import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import orjson
from sglang.srt.managers.io_struct import GenerateReqInput
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from mk_frontend.api.logprobs import Position
from mk_frontend.chat.conversation import Json
from mk_frontend.http.refusals import line_for_the_log, shortened, status_and_message
from mk_frontend.http.streams import outcome_of

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Step:
    """What is new in one sequence. An unstreamed sequence has a single step."""

    index: int
    text: str
    ids: list[int]
    logprobs: list[Position]
    meta: Json
    """SGLang's `meta_info`."""
    prompt_ids: list[int] | None

    @property
    def finish(self) -> Json | None:
        return self.meta["finish_reason"]


class Reply(ABC):
    """Writes a reply in one API's format. All methods but `body` return server-sent events."""

    is_slow = False
    """Whether `add` may take long, and so has to run in a thread."""

    def begin(self) -> bytes:
        return b""

    @abstractmethod
    def add(self, step: Step) -> bytes: ...

    @abstractmethod
    def end(self) -> bytes: ...

    @abstractmethod
    def fail(self, status: int, message: str) -> bytes: ...

    @abstractmethod
    def ping(self) -> bytes:
        """An event that adds nothing. Some clients fail on an SSE comment, or still time out."""

    @abstractmethod
    def body(self, steps: list[Step]) -> Json:
        """The whole of an unstreamed reply."""


def event(data: Json, name: str | None = None) -> bytes:
    head = b"event: %s\n" % name.encode() if name else b""
    return b"%sdata: %s\n\n" % (head, orjson.dumps(data))


def json_response(body: Json) -> Response:
    return Response(orjson.dumps(body), media_type="application/json")


def log_error(error: ValueError | HTTPException) -> None:
    status, message = status_and_message(error)
    if line := line_for_the_log(message):
        is_fault = status >= HTTPStatus.INTERNAL_SERVER_ERROR
        logger.warning("%s: %s", "A request failed" if is_fault else "Refused a request", line)


async def respond(manager: Any, request: GenerateReqInput, reply: Reply, http: Request) -> Response:
    if not request.stream:
        return json_response(await whole_reply(manager, request, reply, http))
    outcome_of(http).ping = reply.ping
    return StreamingResponse(
        _events(manager, request, reply, http),
        media_type="text/event-stream",
        headers={"Cache-Control": "no-cache"},
        background=manager.create_abort_task(request),
    )


async def whole_reply(manager: Any, request: GenerateReqInput, reply: Reply, http: Request) -> Json:
    try:
        (outputs,) = [each async for each in manager.generate_request(request, http)]
    except (ValueError, HTTPException) as error:
        reply.fail(*status_and_message(error))  # A stored response must not stay in progress.
        raise
    outputs = outputs if isinstance(outputs, list) else [outputs]
    steps = (_Progress().step(index, output) for index, output in enumerate(outputs))
    return await asyncio.to_thread(lambda: reply.body(list(steps)))


async def _events(
    manager: Any, request: GenerateReqInput, reply: Reply, http: Request
) -> AsyncIterator[bytes]:
    progress: dict[int, _Progress] = {}
    is_slow = reply.is_slow or request.return_logprob
    try:
        yield reply.begin()
        async with contextlib.aclosing(manager.generate_request(request, http)) as outputs:
            async for output in outputs:
                finish = output["meta_info"]["finish_reason"]
                if finish and finish.get("status_code"):
                    raise HTTPException(finish["status_code"], finish["message"])
                index = output.get("index", 0)
                if index not in progress or manager.incremental_streaming_output:
                    progress[index] = _Progress()
                step = progress[index].step(index, output)
                events = await asyncio.to_thread(reply.add, step) if is_slow else reply.add(step)
                if events:
                    yield events
        yield reply.end()
    except (ValueError, HTTPException) as error:
        log_error(error)
        status, message = status_and_message(error)
        yield reply.fail(status, shortened(message))
    except (asyncio.CancelledError, GeneratorExit):
        reply.fail(HTTPStatus.BAD_REQUEST, "The client hung up.")
        raise
    except Exception:
        logger.exception("A stream failed.")
        yield reply.fail(HTTPStatus.INTERNAL_SERVER_ERROR, "The server failed to write the answer.")


class _Progress:
    """Finds what is new in outputs that each hold everything so far."""

    def __init__(self) -> None:
        self._characters = self._tokens = self._scored = 0

    def step(self, index: int, output: Json) -> Step:
        meta = output["meta_info"]
        text, ids = output["text"][self._characters :], output["output_ids"][self._tokens :]
        # These lists are SGLang's own, and may have grown since it made this output.
        end = meta.get("output_token_logprobs_length")
        chosen = meta.get("output_token_logprobs", [])[self._scored : end]
        top = meta.get("output_top_logprobs", [])[self._scored : end] or [None] * len(chosen)
        self._characters += len(text)
        self._tokens += len(ids)
        self._scored += len(chosen)
        logprobs = list(zip(chosen, top, strict=True))
        return Step(index, text, ids, logprobs, meta, output.get("prompt_token_ids"))
