"""Reads a call that is one JSON object, and passes its arguments on as they are written."""

import json
import re
from collections.abc import Collection

from mk_frontend.chat.events import EventWriter
from mk_frontend.chat.formats.base import Tools
from mk_frontend.chat.formats.source import Emit, Reading, Source, discard

_NAME_KEYS = ("tool_name", "name")
# North sometimes puts the name under one of these.
_MISPLACED_NAME_KEYS = ("function", "tool_call_id")
_ARGUMENT_KEYS = ("parameters", "arguments")
_KEYS = {*_NAME_KEYS, *_MISPLACED_NAME_KEYS, *_ARGUMENT_KEYS, "type", "id"}

# Besides JSON's own: a marker, Llama's separator, and the end of the output.
_AFTER_A_VALUE = ("}", "]", "<", ";", "")
_AFTER_A_COMMA = ("{", *_AFTER_A_VALUE)
_SCALAR = re.compile(r"[\w.+-]*")
# Outside a string JSON has no "<", so a call that lacks a brace stops at the next marker.
_UNQUOTED = re.compile(r'[^"{}\[\]<\\]*')


def read_json_call(
    source: Source, out: EventWriter, tools: Tools, closer: str | None
) -> Reading[bool]:
    """`closer` is the marker that follows calls. Where there is none, the object may as well be an
    answer in JSON, so it counts only with arguments and with none but a call's keys."""
    if not (yield from source.accept_spaced("{")):
        return False
    fields: dict[str, str] = {}
    started = False
    while key := (yield from _read_key(source)):
        if not (closer or started or key in _KEYS):
            return False
        start = source.position
        name = _name(fields, tools)
        is_call = name and (closer or name in tools.schemas) and not _has_stray(fields, name, tools)
        streams = is_call and key in _ARGUMENT_KEYS and not started
        if streams and (yield from source.looking_at("{")):
            started = True
            out.start_call(name)
            inner_keys = {*_ARGUMENT_KEYS, *_parameters(name, tools)}
            if not (yield from _read_value(source, out.arguments, closer, inner_keys)):
                return True
            out.end_call()
        elif (yield from _read_value(source, discard, closer)):
            fields[key] = source.since(start)
        else:
            return started
        yield from source.accept_spaced(",")
    closed = yield from source.accept_spaced("}")
    if started or not closed:
        return started

    name = _name(fields, tools)
    arguments = next((fields[key] for key in _ARGUMENT_KEYS if key in fields), None)
    if not name or _has_stray(fields, name, tools):
        return False
    if arguments is None and not (closer and _KEYS.issuperset(fields)):
        return False
    out.start_call(name)
    # OpenAI's API has the arguments inside a string, and some models imitate it.
    out.arguments("{}" if arguments in (None, "null", '""') else _unquote(arguments) or arguments)
    out.end_call()
    return True


def _name(fields: dict[str, str], tools: Tools) -> str:
    names = [_unquote(fields[key]) for key in _NAME_KEYS if key in fields]
    misplaced = [_unquote(fields[key]) for key in _MISPLACED_NAME_KEYS if key in fields]
    offered = [name for name in names + misplaced if name in tools.schemas]
    return next(filter(None, offered + names), "")


def _parameters(name: str, tools: Tools) -> set[str]:
    """The tool's parameters, apart from those that are named like a call's own keys."""
    properties = tools.schemas.get(name, {}).get("properties")
    return properties.keys() - _KEYS if isinstance(properties, dict) else set()


def _has_stray(fields: dict[str, str], name: str, tools: Tools) -> bool:
    """Whether an argument stands outside the arguments, so that the call would run without it."""
    return not _parameters(name, tools).isdisjoint(fields)


def _unquote(value: str) -> str:
    """Empty unless `value` is a JSON string that can be sent as UTF-8."""
    try:
        return json.loads(value).encode().decode() if value.startswith('"') else ""
    except ValueError:
        return ""


def _read_key(source: Source) -> Reading[str]:
    """Moves up to the key's value. Stays put, and returns "", if no key comes."""
    start = source.position
    if (yield from source.accept_spaced('"')) and (yield from _read_string(source, discard, None)):
        key = _unquote(source.since(start).lstrip())
        if key and (yield from source.accept_spaced(":")):
            yield from source.skip_blank()
            return key
    source.position = start
    return ""


def _read_value(
    source: Source, emit: Emit, closer: str | None, inner_keys: Collection[str] = ()
) -> Reading[bool]:
    """Returns whether the value came to its end. It goes on if one of `inner_keys` follows it."""
    start, depth = source.position, 0
    while mark := (yield from source.accept(*('"{[]}' if depth else '"{['))):
        if mark in "{[":
            depth += 1
        elif mark in "}]" and (depth > 1 or (yield from _value_may_end(source, inner_keys))):
            depth -= 1
        emit(mark)
        if mark == '"' and not (yield from _read_string(source, emit, closer)):
            return False
        if not depth:
            return True
        yield from source.span(_UNQUOTED, emit)
    if depth:
        return False
    yield from source.span(_SCALAR, emit)
    return source.position > start


def _value_may_end(source: Source, inner_keys: Collection[str]) -> Reading[bool]:
    """A model may close the arguments too early, or forget to escape the quotes in `print("}")`.
    Ending them at that brace would give valid JSON, and a client would run half a call."""
    start = source.position
    if (yield from source.accept_spaced(",")):
        key = yield from _read_key(source)
        may_end = key not in inner_keys if key else (yield from _comes_next(source, _AFTER_A_COMMA))
    else:
        may_end = yield from _comes_next(source, _AFTER_A_VALUE)
    source.position = start
    return may_end


def _comes_next(source: Source, characters: tuple[str, ...]) -> Reading[bool]:
    yield from source.skip_blank()
    return (yield from source.peek()) in characters


def _read_string(source: Source, emit: Emit, closer: str | None) -> Reading[bool]:
    """From after the opening quote. `closer` is part of the string unless the output ends there."""
    stops = ('"', "\\", closer) if closer else ('"', "\\")
    while stop := (yield from source.until(stops, emit)):
        source.position += len(stop)
        if stop != closer or (yield from source.peek()):
            emit(stop)
        if stop == '"':
            return True
        if stop == "\\":
            emit((yield from source.take()))
    return False
