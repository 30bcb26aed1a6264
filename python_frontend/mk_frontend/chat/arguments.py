"""A call's arguments as an object, where they came as text that may not be valid JSON."""

import contextlib
import json
from typing import Any

import msgspec


def as_object(text: str) -> dict[str, Any] | None:
    """None unless `text` is a valid JSON object."""
    try:
        return msgspec.json.decode(text, type=dict)
    except (msgspec.DecodeError, RecursionError):
        return None


def from_history(text: str) -> dict[str, Any]:
    """Empty if nothing can be made of `text`, so that a call which was cut off can be sent back.

    Some clients run a call despite a raw line break in a string, or encode its arguments twice.
    The model must still see what that call was.
    """
    if (arguments := as_object(text)) is not None:
        return arguments
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(text, strict=False)
        valid = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        # Half of a surrogate pair cannot be tokenised.
        return as_object(valid.encode(errors="replace").decode()) or {}
    return {}
