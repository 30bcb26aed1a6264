"""Reads the fields of a JSON body. Null means the default, and a wrong type is refused by name."""

import contextlib
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from mk_frontend.chat.conversation import Json

Value = TypeVar("Value")
_TYPE_NAMES = {
    str: "a string",
    bool: "true or false",
    int: "an integer",
    dict: "an object",
    list: "a list",
}
# As with the options that SGLang reads, 5.0 and "5" count as 5.
_COERCED: dict[type, TypeAdapter[Any]] = {kind: TypeAdapter(kind) for kind in (int, bool)}


def optional(holder: Json, name: str, kind: type[Value]) -> Value | None:
    value = holder.get(name)
    if value is None or type(value) is kind:
        return value
    if kind in _COERCED:
        with contextlib.suppress(ValidationError):
            return _COERCED[kind].validate_python(value)
    raise ValueError(f"{name} must be {_TYPE_NAMES[kind]}.")


def required(holder: Json, name: str, kind: type[Value]) -> Value:
    if (value := optional(holder, name, kind)) is None:
        raise ValueError(f"{name} is required, and must be {_TYPE_NAMES[kind]}.")
    return value


def string(holder: Json, name: str) -> str:
    value = holder.get(name)
    return value if type(value) is str else optional(holder, name, str) or ""


def objects(holder: Json, name: str) -> list[Json]:
    values = optional(holder, name, list) or []
    if not all(type(value) is dict for value in values):
        raise ValueError(f"{name} must be a list of objects.")
    return values


def picked(holder: Json, *names: str) -> Json:
    return {name: holder[name] for name in names if holder.get(name) is not None}


def refuse(holder: Json, *names: str) -> None:
    for name in names:
        if holder.get(name):
            raise ValueError(f"This server does not support {name}.")
