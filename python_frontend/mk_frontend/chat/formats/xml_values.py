"""Turns the bare text of an XML parameter into JSON of the type that its schema gives."""

import json
from collections.abc import Collection, Iterator
from typing import Any
from urllib.parse import unquote

from mk_frontend.chat.formats.base import Schema
from mk_frontend.chat.formats.source import Emit

_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}
_BRACKETS = {"[": "array", "{": "object"}
# Qwen3-Coder's template prints these as Python does.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
# A value of up to this many characters is checked as a whole. A longer one streams.
_LONGEST_HELD = 256


class ValueWriter:
    """Takes a value in pieces. One that does not fit its schema's type is written as a string."""

    def __init__(self, types: Collection[str], emit: Emit) -> None:
        self._types = {*types, "integer"} if "number" in types else set(types)
        self._emit = emit
        self._held: list[str] = []
        self._length = 0
        self._streams_as: str | None = None
        if self._types == {"string"}:
            self._stream()

    def add(self, text: str) -> None:
        if self._streams_as == "string":
            self._emit(json.dumps(text, ensure_ascii=False)[1:-1])
        elif self._streams_as:
            self._emit(text)
        else:
            self._held.append(text)
            before, self._length = self._length, self._length + len(text)
            # Where both fit, only the whole value tells an object from a string that is like one.
            if before <= _LONGEST_HELD < self._length and not (
                self._container() and "string" in self._types
            ):
                self._stream()

    def close(self, whole: bool) -> None:
        if not self._streams_as:
            if whole and (typed := self._as_other_than_string("".join(self._held))):
                self._emit(typed)
                return
            self._stream(as_string=whole)
        if whole and self._streams_as == "string":
            self._emit('"')

    def _stream(self, as_string: bool = False) -> None:
        self._streams_as = (not as_string and self._container()) or "string"
        if self._streams_as == "string":
            self._emit('"')
        self.add("".join(self._held))

    def _container(self) -> str | None:
        kind = _BRACKETS.get("".join(self._held)[:_LONGEST_HELD].lstrip()[:1])
        return kind if kind in self._types else None

    def _as_other_than_string(self, text: str) -> str | None:
        text = _PYTHON_WORDS.get(text.strip(), text.strip())
        try:
            # `int` refuses NaN and Infinity, which are not JSON.
            kind = _TYPES[type(json.loads(text, parse_constant=int))]
        except (ValueError, RecursionError):
            return None
        fits = kind in self._types or "string" not in self._types
        return text if fits and kind != "string" else None


def parameter_types(schema: Schema | None, name: str) -> Collection[str]:
    """A parameter that the schema does not know is a string, and one without a type may be any."""
    parts = list(_parts(schema, schema))
    described = [
        properties[name]
        for part in parts
        if isinstance(properties := part.get("properties"), dict) and name in properties
    ] or [extra for part in parts if (extra := part.get("additionalProperties"))]
    if not described:
        return {"string"}
    types: list[Any] = []
    for part in _parts({"anyOf": described}, schema):
        types += _as_list(part.get("type"))
        values = [part["const"]] if "const" in part else _as_list(part.get("enum"))
        types += [_TYPES.get(type(value)) for value in values]
    return {kind for kind in _TYPES.values() if kind in types} or set(_TYPES.values())


def _parts(schema: Any, root: Any) -> Iterator[dict[str, Any]]:
    """A schema and those that it refers to or combines. It is a client's, and may be malformed."""
    waiting, seen = [schema], set()
    while waiting:
        part = waiting.pop()
        if isinstance(part, dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            waiting.append(_resolve(part.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += _as_list(part.get(keyword))


def _resolve(reference: Any, root: Any) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    try:
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            root = root[int(key) if isinstance(root, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return root


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
