"""Reads a call that is one JSON object, and passes its arguments on as they are written."""

import json
import re

from mk_frontend.chat.events import EventWriter
from mk_frontend.chat.formats.base import Tools
from mk_frontend.chat.formats.source import Emit, Reading, Source, discard

_NAME_KEYS = ("tool_name", "name")
# North sometimes puts the name under one of these.
_MISPLACED_NAME_KEYS = ("function", "tool_call_id")
_ARGUMENT_KEYS = ("parameters", "arguments")
_KEYS = {*_NAME_KEYS, *_MISPLACED_NAME_KEYS, *_ARGUMENT_KEYS, "type", "id"}

# Besides JSON's own: a marker, Llama's separator, and the end of the output.
_AFTER_A_VALUE = (",", "}", "]", "<", ";", "")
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
        if key in _ARGUMENT_KEYS and name and not started and (yield from source.looking_at("{")):
            started = True
            out.start_call(name)
            if not (yield from _read_value(source, out.arguments, closer)):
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
    if not name or (arguments is None and not (closer and _KEYS.issuperset(fields))):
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


def _read_value(source: Source, emit: Emit, closer: str | None) -> Reading[bool]:
    """Returns whether the value came to its end."""
    start, depth = source.position, 0
    while mark := (yield from source.accept(*('"{[]}' if depth else '"{['))):
        if mark in "{[":
            depth += 1
        elif mark in "}]" and (depth > 1 or (yield from _may_follow_a_value(source))):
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


def _may_follow_a_value(source: Source) -> Reading[bool]:
    """If a model forgets to escape the quotes in `print("}")`, that brace seems to close the
    arguments. Ending them there would give valid JSON, and a client would run half a call."""
    start = source.position
    yield from source.skip_blank()
    following = yield from source.peek()
    source.position = start
    return following in _AFTER_A_VALUE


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
