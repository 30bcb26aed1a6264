"""The output items of `/v1/responses`, and the events that stream each kind."""

import uuid
from abc import ABC, abstractmethod
from typing import Any

from sglang.srt.entrypoints.openai.responses_adapters import (
    decode_custom_tool_input,
    decode_custom_tool_input_prefix,
    encode_reasoning_state,
)

from mk_frontend.api.call_input import call_input
from mk_frontend.api.responses.tools import Origin
from mk_frontend.chat.answer import Block
from mk_frontend.chat.conversation import Json

Event = tuple[str, Json]
"""Its type after `response.`, and the fields that are particular to it."""


class Item(ABC):
    prefix: str

    def __init__(self, block: Block) -> None:
        self.block = block
        self.id = f"{self.prefix}_{uuid.uuid4().hex}"

    @abstractmethod
    def fields(self, text: str) -> Json:
        """The item when it holds `text`, which is empty as it opens."""

    def opened(self) -> list[Event]:
        return []

    def grown(self, text: str) -> list[Event]:
        return []

    def closed(self, text: str) -> list[Event]:
        return []


class ReasoningItem(Item):
    prefix = "rs"

    def __init__(self, block: Block, as_summary: bool, packs_state: bool) -> None:
        super().__init__(block)
        self._as_summary, self._packs_state = as_summary, packs_state
        self._kind = "summary_text" if as_summary else "reasoning_text"
        self._part = "reasoning_summary_part" if as_summary else "content_part"
        self._text = "reasoning_summary_text" if as_summary else "reasoning_text"
        self._place = {"summary_index" if as_summary else "content_index": 0}

    def fields(self, text: str) -> Json:
        has_summary, has_state = text and self._as_summary, text and self._packs_state
        return {
            "type": "reasoning",
            "summary": [{"type": "summary_text", "text": text}] if has_summary else [],
            "content": [{"type": "reasoning_text", "text": text}] if text else [],
            "encrypted_content": encode_reasoning_state(text) if has_state else None,
        }

    def opened(self) -> list[Event]:
        return [(f"{self._part}.added", self._place | {"part": {"type": self._kind, "text": ""}})]

    def grown(self, text: str) -> list[Event]:
        return [(f"{self._text}.delta", self._place | {"delta": text})]

    def closed(self, text: str) -> list[Event]:
        return [
            (f"{self._text}.done", self._place | {"text": text}),
            (f"{self._part}.done", self._place | {"part": {"type": self._kind, "text": text}}),
        ]


class MessageItem(Item):
    prefix = "msg"
    phase: str | None = None
    logprobs: list[Any] | None = None

    def fields(self, text: str) -> Json:
        content = [self._part(text)] if text else []
        return {"type": "message", "role": "assistant", "content": content, "phase": self.phase}

    def opened(self) -> list[Event]:
        return [("content_part.added", {"content_index": 0, "part": self._part("")})]

    def grown(self, text: str) -> list[Event]:
        return [("output_text.delta", {"content_index": 0, "delta": text, "logprobs": []})]

    def closed(self, text: str) -> list[Event]:
        return [
            ("output_text.done", {"content_index": 0, "text": text, "logprobs": []}),
            ("content_part.done", {"content_index": 0, "part": self._part(text)}),
        ]

    def _part(self, text: str) -> Json:
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self.logprobs}


class FunctionCall(Item):
    prefix = "fc"

    def __init__(self, block: Block, origin: Origin) -> None:
        super().__init__(block)
        self._names = {"name": origin.name}
        if origin.namespace:
            self._names["namespace"] = origin.namespace

    def fields(self, text: str) -> Json:
        return {"type": "function_call", "call_id": self.block.id, "arguments": text} | self._names

    def grown(self, text: str) -> list[Event]:
        return [("function_call_arguments.delta", {"delta": text})]

    def closed(self, text: str) -> list[Event]:
        return [("function_call_arguments.done", {"arguments": text} | self._names)]


class CustomCall(FunctionCall):
    """The model writes the tool's input as a function's only argument."""

    prefix = "ctc"
    _arrived = _decoded = _sent = 0

    def fields(self, text: str) -> Json:
        given = {"call_id": self.block.id, "input": decode_custom_tool_input(text)}
        return {"type": "custom_tool_call"} | given | self._names

    def grown(self, text: str) -> list[Event]:
        self._arrived += len(text)
        # Each decoding reads the whole text. Waiting until it has grown by 2% keeps that linear.
        if self._arrived < 1.02 * self._decoded:
            return []
        self._decoded = self._arrived
        return self._rest_of(decode_custom_tool_input_prefix(self.block.text))

    def closed(self, text: str) -> list[Event]:
        """Arguments that were cut off stay as they are, so that no client can run half an input."""
        whole = decode_custom_tool_input(text)
        rest = self._rest_of(whole if self.block.is_closed else "")
        return [*rest, ("custom_tool_call_input.done", {"input": whole})]

    def _rest_of(self, decoded: str) -> list[Event]:
        delta, self._sent = decoded[self._sent :], max(self._sent, len(decoded))
        return [("custom_tool_call_input.delta", {"delta": delta})] if delta else []


class SearchCall(Item):
    """Codex's search for deferred tools."""

    prefix = "tsc"

    def fields(self, text: str) -> Json:
        arguments = call_input(self.block) if text else {}
        call = {"call_id": self.block.id, "execution": "client", "arguments": arguments}
        return {"type": "tool_search_call"} | call
