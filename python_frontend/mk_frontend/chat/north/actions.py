"""Reads the JSON of action blocks as it arrives, and passes arguments on as they were written.

Nothing is repaired: arguments that were cut off stay invalid JSON, so no client can run them.
"""

import json
import re
from dataclasses import dataclass, field

_TOKEN = re.compile(r'[\\"{}\[\]:,]|[^\\"{}\[\]:,]+')
_NAME_KEYS = ("tool_name", "name")
_ARGUMENT_KEYS = ("parameters", "arguments")


@dataclass(frozen=True)
class CallDelta:
    index: int
    name: str | None
    """Only in a call's first delta, which also has the beginning of its arguments."""
    arguments: str


@dataclass
class _Call:
    name: str = ""
    index: int | None = None
    """Given with the first delta."""
    key: str | None = None
    word: list[str] = field(default_factory=list)
    """The key or the plain value that is being read."""
    unsent: list[str] = field(default_factory=list)
    has_arguments: bool = False
    depth: int = 0
    """Of brackets within the call's own braces."""


class ActionReader:
    def __init__(self) -> None:
        self.calls = 0
        self.unfinished: set[int] = set()
        """The calls whose arguments have begun and not ended."""
        self.in_string = False
        self._escaped = False
        self._call: _Call | None = None
        self._deltas: list[CallDelta] = []

    def feed(self, text: str) -> list[CallDelta]:
        for token in _TOKEN.findall(text):
            if self._call is not None:
                self._read(self._call, token)
            elif token == "{":
                self._call = _Call()
        if self._call is not None:
            self._send(self._call)
        deltas, self._deltas = self._deltas, []
        return deltas

    def end_block(self) -> None:
        self._call = None

    def _read(self, call: _Call, token: str) -> None:
        nested = call.depth > 0
        if self.in_string:
            self.in_string = self._escaped or token != '"'
            self._escaped = not self._escaped and token == "\\"
        elif token == '"':
            self.in_string = True
        elif token in ("{", "["):
            call.depth += 1
            nested = True
        elif nested and token in ("}", "]"):
            call.depth -= 1
        elif not nested and token in (":", ",", "}", "]"):
            self._end_word(call, token)
            return

        if nested and call.key in _ARGUMENT_KEYS:
            call.unsent.append(token)
            call.has_arguments = True
        else:
            call.word.append(token)

    def _end_word(self, call: _Call, delimiter: str) -> None:
        word = _string_value("".join(call.word))
        call.word.clear()
        if delimiter == ":":
            call.key = word
            return
        if call.key in _NAME_KEYS:
            call.name = call.name or word
        elif call.key in _ARGUMENT_KEYS and word:  # JSON inside a string, as OpenAI writes it
            call.unsent.append(word)
            call.has_arguments = True
        call.key = None
        if delimiter != ",":
            if not call.has_arguments:
                call.unsent.append("{}")
            self._send(call)
            self._call = None

    def _send(self, call: _Call) -> None:
        """A name waits for its arguments, since clients would run a call that has none."""
        if not (call.name and call.unsent):
            return
        name = None
        if call.index is None:
            name, call.index = call.name, self.calls
            self.calls += 1
        self._deltas.append(CallDelta(call.index, name, "".join(call.unsent)))
        call.unsent.clear()
        if call.depth and call.key in _ARGUMENT_KEYS:
            self.unfinished.add(call.index)
        else:
            self.unfinished.discard(call.index)


def _string_value(word: str) -> str:
    """Empty unless `word` is a JSON string that can be sent as UTF-8."""
    try:
        value: str = json.loads(word) if word.lstrip().startswith('"') else ""
        return value.encode().decode()
    except ValueError:
        return ""
