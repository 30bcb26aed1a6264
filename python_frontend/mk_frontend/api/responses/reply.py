"""Writes a reply of `/v1/responses`."""

import itertools
import time
from typing import Any

from mk_frontend.api.fields import objects, optional
from mk_frontend.api.generation import Reply, Step, event
from mk_frontend.api.logprobs import serialised
from mk_frontend.api.model import Turn
from mk_frontend.api.responses import items
from mk_frontend.api.responses.request import includes
from mk_frontend.api.responses.tools import ResponseTools
from mk_frontend.chat.answer import Block
from mk_frontend.chat.conversation import Json

_STATUSES = {"stop": "completed", "length": "incomplete", "abort": "failed"}
_ECHOED: Json = {
    **dict.fromkeys(["instructions", "max_output_tokens", "previous_response_id", "temperature"]),
    **dict.fromkeys(["top_p", "user"]),
    "metadata": {},
    "parallel_tool_calls": True,
    "store": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "truncation": "disabled",
}
_TOOL_DEFAULTS: Json = {"description": None, "parameters": None, "strict": False}


class ResponsesReply(Reply):
    def __init__(self, body: Json, turn: Turn, tools: ResponseTools) -> None:
        self._turn, self._tools = turn, tools
        reasoning = optional(body, "reasoning", dict) or {}
        self._as_summary = reasoning.get("summary") not in (None, "none")
        self._packs_state = includes(body, "reasoning.encrypted_content")
        self._numbers = itertools.count()
        self._open: items.Item | None = None
        self._logprobs: list[Any] = []
        echoed = {
            name: default if body.get(name) is None else body[name]
            for name, default in _ECHOED.items()
        }
        echoed["tools"] = [_TOOL_DEFAULTS | tool for tool in objects(body, "tools")]
        self.response: Json = {
            "id": turn.options.rid,
            "object": "response",
            "created_at": int(time.time()),
            "model": body.get("model") or turn.model.name,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(["usage", "error", "incomplete_details"]),
            "reasoning": {"effort": reasoning.get("effort"), "summary": None},
            # Serialised once, and here in a thread, since several events repeat them.
            **{name: serialised(value) for name, value in echoed.items()},
        }
        """The response so far. The store holds this same dict, and so sees each change."""

    def begin(self) -> bytes:
        return self._event("created", response=self.response) + self.ping()

    def add(self, step: Step) -> bytes:
        events = []
        self._logprobs += self._turn.model.vocabulary.entries(step.logprobs)
        for block, text in self._turn.read(step):
            if self._open is None or block is not self._open.block:
                events += self._close_item("completed", is_last=False)
                self._open = self._item(block)
                events.append(self._item_event("added", self._open, "", "in_progress"))
                events += self._events_of(self._open, self._open.opened())
            events += self._events_of(self._open, self._open.grown(text))
        if step.finish:
            status = _STATUSES[step.finish["type"]]
            of_item = "completed" if status == "completed" else "incomplete"
            events += self._close_item(of_item, is_last=True)
            self._finish(status, step.finish.get("message"))
            self.response["usage"] = _usage(step.meta)
        return b"".join(events)

    def end(self) -> bytes:
        status = self.response["status"]
        return self._event("failed" if status == "cancelled" else status, response=self.response)

    def fail(self, status: int, message: str) -> bytes:
        self._finish("failed", message)
        return self.end()

    def ping(self) -> bytes:
        return self._event("in_progress", response=self.response | {"output": []})

    def body(self, steps: list[Step]) -> Json:
        self.add(*steps)
        return self.response

    def _finish(self, status: str, message: str | None) -> None:
        if self.response["status"] != "in_progress":  # It was cancelled, or has ended.
            return
        self.response["status"] = status
        if status == "incomplete":
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        elif status == "failed":
            self.response["error"] = {"code": "server_error", "message": message}

    def _item(self, block: Block) -> items.Item:
        if block.kind == "reasoning":
            return items.ReasoningItem(block, self._as_summary, self._packs_state)
        if block.kind == "text":
            return items.MessageItem(block)
        origin = self._tools.origin(block.name)
        if origin.kind == "tool_search":
            return items.SearchCall(block)
        return (items.CustomCall if origin.kind == "custom" else items.FunctionCall)(block, origin)

    def _close_item(self, status: str, is_last: bool) -> list[bytes]:
        if (item := self._open) is None:
            return []
        if item.block.kind == "call":
            status = "completed" if item.block.is_closed else "incomplete"
        if isinstance(item, items.MessageItem):
            has_calls = self._turn.answers[0].calls
            item.phase = "final_answer" if is_last and not has_calls else "commentary"
            if self._turn.options.logprobs:
                item.logprobs, self._logprobs = self._logprobs, []
        text = item.block.text
        events = self._events_of(item, item.closed(text))
        return [*events, self._item_event("done", item, text, status)]

    def _item_event(self, kind: str, item: items.Item, text: str, status: str) -> bytes:
        fields = {"id": item.id, "status": status} | item.fields(text)
        output = self.response["output"]
        written = self._event(f"output_item.{kind}", output_index=len(output), item=fields)
        if kind == "done":
            output.append(fields)
        return written

    def _events_of(self, item: items.Item, events: list[items.Event]) -> list[bytes]:
        place = {"item_id": item.id, "output_index": len(self.response["output"])}
        return [self._event(kind, **place, **fields) for kind, fields in events]

    def _event(self, kind: str, **fields: Any) -> bytes:
        if not self._turn.options.stream:
            return b""
        kind = f"response.{kind}"
        return event({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)


def _usage(meta: Json) -> Json:
    prompt, output = meta.get("prompt_tokens", 0), meta["completion_tokens"]
    return {
        "input_tokens": prompt,
        "input_tokens_details": {
            "cached_tokens": meta.get("cached_tokens", 0),
            "cache_write_tokens": 0,
        },
        "output_tokens": output,
        "output_tokens_details": {"reasoning_tokens": meta.get("reasoning_tokens", 0)},
        "total_tokens": prompt + output,
    }
