"""Remembers what an answer loses on its way to the client and back.

A client parses a call's arguments, fills in defaults and writes them anew. It gets nothing for an
empty block of thinking. The next prompt would then differ from the tokens that the cache holds.
"""

import contextlib
import json
from dataclasses import dataclass

import msgspec

from mk_frontend.chat.conversation import Call, Json, Message
from mk_frontend.chat.formats.north import END_THINKING
from mk_frontend.chat.lru import Lru
from mk_frontend.chat.toolbox import Toolbox

REMEMBERED_CHARACTERS = 2**24
_ENTRY_SIZE = 256
_THINKING_ENDS = (END_THINKING, "</think>")


class WrittenArguments(Json):
    """A template that prints each value reads the dict. One that uses `tojson` gets `text`."""

    def __init__(self, values: Json, text: str) -> None:
        super().__init__(values)
        self.text = text


@dataclass(frozen=True)
class Spelling:
    """How the model wrote one call's arguments."""

    keys: tuple[str, ...]
    parsed: Json | None = None
    written: WrittenArguments | None = None
    """These two are kept only if a template would spell the values differently."""

    def restore(self, call: Call, tools: Toolbox) -> Json:
        """The arguments as the model wrote them, unless the client has changed their meaning."""
        given = call.arguments
        if tuple(given) != self.keys:
            added = given.keys() - self.keys
            only_defaults = all(tools.is_default(call.name, key, given[key]) for key in added)
            if only_defaults and len(given) == len(self.keys) + len(added):
                given = {key: given[key] for key in self.keys}
        return self.written if self.written and given == self.parsed else given


@dataclass(frozen=True)
class Written:
    empty_thinking: bool
    calls: list[Spelling]


class WrittenAnswers:
    def __init__(self) -> None:
        self._answers = Lru[Written](REMEMBERED_CHARACTERS)

    def remember(self, history: list[Message], answer: Message, output: str) -> None:
        """`output` is the turn's raw text."""
        calls = [_spelling(call.arguments, str(call.sent), output) for call in answer.calls]
        # A marker that reached the client within the text comes back by itself.
        has_block = any(output.count(end) > answer.text.count(end) for end in _THINKING_ENDS)
        empty_thinking = has_block and not answer.reasoning
        size = _ENTRY_SIZE + sum(
            len(each.written.text if each.written else str(each.keys)) for each in calls
        )
        key = _key(len(history), history[-1], answer)
        self._answers.put(key, Written(empty_thinking, calls), size)

    def recall(self, messages: list[Message]) -> dict[int, Written]:
        """What is remembered of the answers among `messages`, by their index."""
        places = [n for n in range(1, len(messages)) if messages[n].role == "assistant"]
        found = self._answers.get_each([_key(n, messages[n - 1], messages[n]) for n in places])
        return {place: written for place, written in zip(places, found, strict=True) if written}


def _key(place: int, before: Message, answer: Message) -> int:
    """Identifies an answer. The calls' ids are left out, since some clients replace them."""
    return hash((place, before.text, answer.text, *[call.name for call in answer.calls]))


def _spelling(parsed: Json, text: str, output: str) -> Spelling:
    if not parsed:
        return Spelling(())
    spelt = _xml_spellings(parsed, text, output)
    if not spelt and (text not in output or text == json.dumps(parsed, ensure_ascii=False)):
        return Spelling(tuple(parsed))
    return Spelling(tuple(parsed), parsed, WrittenArguments(parsed | spelt, text))


def _xml_spellings(parsed: Json, text: str, output: str) -> dict[str, str]:
    """In Qwen's XML, a value that is no string may be spelt as in JSON or as in Python."""
    spelt = {}
    with contextlib.suppress(msgspec.DecodeError):
        for name, raw in msgspec.json.decode(text, type=dict[str, msgspec.Raw]).items():
            if name in parsed and not isinstance(parsed[name], str):
                for value in (bytes(raw).decode(), str(parsed[name])):
                    if f"<parameter={name}>\n{value}\n" in output:
                        spelt[name] = value
    return spelt
