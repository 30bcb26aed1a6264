"""One answer of the model, gathered from the parser's events into blocks."""

import uuid
from dataclasses import dataclass, field
from typing import Literal

from mk_frontend.chat.conversation import Call, Json, Message
from mk_frontend.chat.events import CallArguments, CallEnd, CallStart, Event, Reasoning, Text
from mk_frontend.chat.parser import Parser

Kind = Literal["reasoning", "text", "call"]


@dataclass(eq=False)
class Block:
    kind: Kind
    pieces: list[str] = field(default_factory=list)
    """Of the text, or of a call's arguments."""
    name: str = ""
    number: int = 0
    """Among the answer's calls."""
    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex[:24]}")
    is_closed: bool = False
    """Whether the model finished this call."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


Delta = tuple[Block, str]


class Answer:
    def __init__(self, parser: Parser) -> None:
        self.blocks: list[Block] = []
        self.calls: list[Block] = []
        self.output: list[str] = []
        """The raw text."""
        self._parser = parser

    def read(self, text: str, finish: Json | None) -> list[Delta]:
        """Takes the new text, and SGLang's finish reason with the last of it."""
        self.output.append(text)
        events = self._parser.feed(text)
        if finish:
            met_stop_string = isinstance(finish.get("matched"), str)
            events = events + self._parser.finish(finish["type"] != "stop" or met_stop_string)
        return [delta for event in events if (delta := self._add(event))]

    def joined(self, kind: Kind) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    def awaits_results(self, finish: Json) -> bool:
        """Whether the answer ended with calls that the client can run."""
        is_whole = finish["type"] == "stop" and all(call.is_closed for call in self.calls)
        return bool(self.calls) and is_whole

    def fall_back_on_reasoning(self) -> list[Delta]:
        """Repeats the reasoning as text, if the answer has nothing else."""
        if [block.kind for block in self.blocks] != ["reasoning"]:
            return []
        self.blocks.append(block := Block("text", self.blocks[0].pieces))
        return [(block, block.text)]

    def as_message(self) -> Message:
        calls = [Call(call.id, call.name, call.text) for call in self.calls]
        return Message("assistant", self.joined("text"), self.joined("reasoning"), calls)

    def _add(self, event: Event) -> Delta | None:
        match event:
            case CallStart():
                self.calls.append(Block("call", name=event.name, number=event.index))
                self.blocks.append(self.calls[-1])
                return None
            case CallEnd():
                self.calls[-1].is_closed = True
                return None
            case CallArguments():
                pass
            case Reasoning() | Text():
                kind: Kind = "text" if isinstance(event, Text) else "reasoning"
                if not self.blocks or self.blocks[-1].kind != kind:
                    self.blocks.append(Block(kind))
        self.blocks[-1].pieces.append(event.text)
        return self.blocks[-1], event.text
