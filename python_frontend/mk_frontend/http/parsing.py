"""Parses a JSON body within the limits. Each check raises a ValueError that names the cause.

The parser holds the GIL, so a large body is measured first, a slice at a time. It is msgspec's,
because orjson caches keys across requests by their hash alone.
"""

import asyncio
import re
import time
from typing import Any

import msgspec

from mk_frontend.garbage import no_collection
from mk_frontend.limits import (
    MAX_JSON_DEPTH,
    MAX_JSON_VALUES,
    MAX_SEQUENCES,
    MAX_TOKEN_IDS,
)

# A smaller body is quick to parse and check, whatever it holds.
LARGE_BYTES = 2**20
SLICE_BYTES = 2**18
EXCERPT_BYTES = 40
# Writes each digit as 0, and as x whatever marks an object, an array, a float or a boolean.
_KINDS = bytes.maketrans(b"123456789[{.eE", b"000000000xxxxx")
_TOO_DEEP = f"the body is nested more than {MAX_JSON_DEPTH} deep."
_TOO_MANY = f"the body has over {MAX_JSON_VALUES} JSON values"


async def parse(data: bytes, prompt_field: str | None) -> dict[str, Any]:
    """The token ids in `prompt_field` have a limit of their own."""
    if is_large := len(data) > LARGE_BYTES:
        await _measure(data)
    began = time.thread_time()
    try:
        with no_collection():
            body = msgspec.json.decode(data)
    except RecursionError:
        raise ValueError(_TOO_DEEP.capitalize()) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"The body is not valid JSON: {_with_excerpt(error, data)}.") from None
    if not isinstance(body, dict):
        raise ValueError("The body must be a JSON object.")
    if is_large:
        await asyncio.sleep(time.thread_time() - began)  # Lets the other requests catch up.
        await asyncio.to_thread(_check_values, body, prompt_field)
    else:
        _check_values(body, prompt_field)
    return body


async def _measure(data: bytes) -> None:
    """Refuses what would be slow to parse. The exact limits are checked afterwards."""
    commas = keys = quotes = costly = in_string = 0
    backslash = b""
    for start in range(0, len(data), SLICE_BYTES):
        text = backslash + data[start : start + SLICE_BYTES]
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        backslash = b"\\" if text.endswith(b"\\") else b""
        parts = text.split(b'"')
        outside = b"".join(parts[in_string::2]).translate(_KINDS)
        in_string ^= (len(parts) - 1) % 2
        commas += outside.count(b",")
        keys += outside.count(b":")
        # Any value but a small integer is costly. A string has two quotes, and may be a key.
        quotes += len(parts) - 1
        costly += outside.count(b"x") + outside.count(b"0" * 20)
        values = max(keys, costly + quotes // 2 - keys, commas - MAX_TOKEN_IDS)
        if values > MAX_JSON_VALUES + 1:  # The body itself does not count.
            raise ValueError(f"Either {_TOO_MANY}, or over {MAX_TOKEN_IDS} token ids.")
        await asyncio.sleep(0)


def _with_excerpt(error: Exception, data: bytes) -> str:
    if (place := re.search(r"\(byte (\d+)\)", str(error))) is None:
        return str(error)
    at = int(place[1])
    return f"{error}, in {data[max(0, at - EXCERPT_BYTES) : at + 10].decode(errors='replace')!r}"


def _check_values(body: dict[str, Any], prompt_field: str | None) -> None:
    room = MAX_JSON_VALUES
    for name, value in body.items():
        if name != prompt_field or not _is_token_ids(name, value):
            room -= _count_values(name, value, room)
            body[name] = _within_64_bits(value)


def _is_token_ids(name: str, value: Any) -> bool:
    """Raises at the first wrong item. pydantic would describe every wrong one three times."""
    if not (isinstance(value, list) and value):
        return False
    if isinstance(value[0], str):
        check_items(name, value, str, "texts")
        return False
    rows = value if isinstance(value[0], list) else [value]
    if len(rows) > MAX_SEQUENCES:
        raise ValueError(f"{name} may hold at most {MAX_SEQUENCES} prompts, not {len(rows)}.")
    for row in rows:
        check_items(name, row, int, "token ids")
    if sum(map(len, rows)) > MAX_TOKEN_IDS:
        raise ValueError(f"{name} may hold at most {MAX_TOKEN_IDS} token ids.")
    return True


def check_items(name: str, items: Any, kind: Any, noun: str) -> None:
    try:
        msgspec.convert(items, list[kind])
    except msgspec.ValidationError as error:
        raise ValueError(f"{name} must hold {noun}: {error}.") from None


def _count_values(name: str, value: Any, room: int) -> int:
    count, level = 0, [value]
    for _ in range(MAX_JSON_DEPTH):
        count += len(level)
        if count > room:
            raise ValueError(f"With {name!r}, {_TOO_MANY}.")
        containers = [each for each in level if type(each) in (dict, list)]
        if not containers:
            return count
        level = []
        for each in containers:
            level += each.values() if type(each) is dict else each
    raise ValueError(f"In {name!r}, {_TOO_DEEP}")


def _within_64_bits(value: Any) -> Any:
    """Makes a float of a larger integer, as in a schema's `maximum`, which no reply could hold."""
    if type(value) is dict or type(value) is list:
        for key, item in value.items() if type(value) is dict else enumerate(value):
            if type(item) is not str:
                value[key] = _within_64_bits(item)
    elif type(value) is int and not -(2**63) <= value < 2**64:
        if abs(value) > 10**308:
            raise ValueError("The body holds a number that is out of range.")
        return float(value)
    return value
