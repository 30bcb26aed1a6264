"""Writes a reply of `/v1/messages`."""

from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException

from mk_frontend.api.call_input import call_input
from mk_frontend.api.generation import Reply, Step, event
from mk_frontend.api.model import Turn
from mk_frontend.chat.answer import Block
from mk_frontend.chat.conversation import Json
from mk_frontend.http.refusals import ERROR_TYPES

# We check no signature, but some clients send back only the thinking that has one.
SIGNATURE = "unsigned"
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(Reply):
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._has_started = False
        self._open: Block | None = None
        self._index = -1

    def add(self, step: Step) -> bytes:
        events = [self._start(step.meta)]
        for block, text in self._turn.read(step):
            if block is not self._open:
                events += [self._close_block(), self._open_block(block)]
            kind, field = _DELTAS[block.kind]
            events.append(self._delta({"type": kind, field: text}))
        if step.finish:
            ending = self._ending(step.finish)
            if self._open is None:
                events.append(self._open_block(Block("text")))
            events.append(self._close_block())
            events.append(_event("message_delta", delta=ending, usage=self._usage(step.meta)))
        return b"".join(events)

    def end(self) -> bytes:
        return _event("message_stop")

    def fail(self, status: int, message: str) -> bytes:
        kind = ERROR_TYPES.get(status, "invalid_request_error")
        return _event("error", error={"type": kind, "message": message})

    def ping(self) -> bytes:
        return self._start({"prompt_tokens": self._turn.prompt_tokens}) + _event("ping")

    def body(self, steps: list[Step]) -> Json:
        (step,) = steps
        self._turn.read(step)
        blocks = self._turn.answers[0].blocks or [Block("text")]
        content = [_content(block, block.text) for block in blocks]
        return self._message(content, step.meta) | self._ending(step.meta["finish_reason"])

    def _start(self, meta: Json) -> bytes:
        """Waits for the first token or ping, since only the first token tells what was cached."""
        if self._has_started:
            return b""
        self._has_started = True
        return _event("message_start", message=self._message([], meta | {"completion_tokens": 0}))

    def _message(self, content: list[Json], meta: Json) -> Json:
        return {
            "id": self._turn.options.rid,
            "type": "message",
            "role": "assistant",
            "model": self._turn.options.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(meta),
        }

    def _usage(self, meta: Json) -> Json:
        reports_cache = self._turn.model.settings.enable_cache_report
        cached = meta.get("cached_tokens", 0) if reports_cache else 0
        return {
            "input_tokens": meta["prompt_tokens"] - cached,
            **({"cache_read_input_tokens": cached} if cached else {}),
            "output_tokens": meta["completion_tokens"],
        }

    def _ending(self, finish: Json) -> Json:
        if finish["type"] == "abort":  # The API has no stop reason for this.
            raise HTTPException(HTTPStatus.INTERNAL_SERVER_ERROR, "The request was aborted.")
        if finish.get("matched") in (self._turn.options.stop or ()):
            return {"stop_reason": "stop_sequence", "stop_sequence": finish["matched"]}
        answer = self._turn.answers[0]
        if answer.awaits_results(finish):
            reason = "tool_use"
        else:  # No other reason tells a client that a call is unfinished.
            reason = "max_tokens" if finish["type"] == "length" or answer.calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def _open_block(self, block: Block) -> bytes:
        self._open, self._index = block, self._index + 1
        return _event("content_block_start", index=self._index, content_block=_content(block, ""))

    def _close_block(self) -> bytes:
        if self._open is None:
            return b""
        signed = b""
        if self._open.kind == "reasoning":
            signed = self._delta({"type": "signature_delta", "signature": SIGNATURE})
        return signed + _event("content_block_stop", index=self._index)

    def _delta(self, delta: Json) -> bytes:
        return _event("content_block_delta", index=self._index, delta=delta)


def _event(kind: str, **fields: Any) -> bytes:
    return event({"type": kind, **fields}, kind)


def _content(block: Block, text: str) -> Json:
    """`text` is all of the block's, or empty as the block opens in a stream."""
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": SIGNATURE if text else ""}
    if block.kind == "text":
        return {"type": "text", "text": text}
    given = call_input(block) if text else {}
    return {"type": "tool_use", "id": block.id, "name": block.name, "input": given}
