"""Turns the content of a message, in any API's parts, into text that a text model can read."""

import base64
import codecs
import contextlib
from typing import Any

import msgspec

from mk_frontend.api.fields import optional, string
from mk_frontend.chat.conversation import Json, join_parts
from mk_frontend.chat.toolbox import Toolbox
from mk_frontend.limits import MAX_TEXT_BYTES

_TEXT_PARTS = frozenset({"text", "input_text", "output_text", "summary_text", "reasoning_text"})
_MEDIA = {"image": "An image", "screenshot": "An image", "audio": "Audio", "video": "A video"}
# These fields of hosted tools' items mean nothing to a model, and some are megabytes long.
_OPAQUE = frozenset({
    "id", "call_id", "tool_use_id", "status", "cache_control", "encrypted_content",
    "encrypted_index", "encrypted_stdout",
})  # fmt: skip


def text_of(content: Any, tools: Toolbox) -> str:
    if type(content) is str:
        return content
    if content is not None and type(content) is not list:
        raise ValueError("A message's content must be a string or a list of parts.")
    return join_parts([part_text(part, tools) for part in content or ()])


def part_text(part: Any, tools: Toolbox) -> str:
    if type(part) is str:
        return part
    if type(part) is not dict:
        raise ValueError("Each part of a message's content must be an object.")
    kind = string(part, "type")
    if kind in _TEXT_PARTS or (not kind and "text" in part):
        return string(part, "text")
    if kind == "refusal":
        return string(part, "refusal")
    if kind == "tool_reference":
        return tools.load(string(part, "tool_name") or string(part, "name"))
    if kind == "document":
        return _document(part, tools)
    if kind in ("file", "input_file"):
        file = optional(part, "file", dict) or part
        return _file(string(file, "filename"), string(file, "file_data"))
    if kind == "search_result":
        source = part.get("source")
        source = source.get("url") if isinstance(source, dict) else source
        found = text_of(part.get("content"), tools)
        return join_parts([string(part, "title"), str(source or ""), found])
    if is_hosted(part):
        return hosted_item(part)
    return left_out(_medium(kind) or f"A part of type {kind or 'unknown'}")


def is_hosted(part: Json) -> bool:
    """Whether it is a call or result that stands among the text, as those of hosted tools do."""
    return string(part, "type").endswith(("tool_use", "tool_result"))


def hosted_item(item: Json) -> str:
    """A call to a tool that another server ran, or its result."""
    fields = {name: value for name, value in item.items() if name != "type"}
    if item["type"] == "image_generation_call":
        fields["result"] = left_out("An image")
    return f"[{item['type']}: {msgspec.json.encode(_readable(fields)).decode()}]"


def _readable(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_readable, value))
    if not isinstance(value, dict):
        return value
    kind = str(value.get("type"))
    if what := "A file" if kind == "base64" else _medium(kind):
        return left_out(what)
    return {name: _readable(each) for name, each in value.items() if name not in _OPAQUE}


def _medium(kind: str) -> str | None:
    return next((what for word, what in _MEDIA.items() if word in kind), None)


def left_out(what: str) -> str:
    return f"[{what} was left out here, because this model reads only text.]"


def _document(part: Json, tools: Toolbox) -> str:
    source, title = optional(part, "source", dict) or {}, string(part, "title")
    if source.get("type") == "text":
        text = string(source, "data")
    elif source.get("type") == "content":
        text = text_of(source.get("content"), tools)
    else:
        text = _file("", string(source, "data"), string(source, "media_type"))
    return join_parts([title, string(part, "context"), text])


def _file(name: str, data: str, media_type: str = "") -> str:
    """`data` is base64, bare or as a data URL. Clients label a text file with any media type."""
    text = ""
    if len(data) <= 2 * MAX_TEXT_BYTES:
        is_text = media_type.startswith("text/") or data.startswith("data:text/")
        with contextlib.suppress(ValueError):
            raw = base64.b64decode(data.rpartition(",")[2])
            is_wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            encoding = "utf-16" if is_wide else "utf-8-sig"
            text = raw.decode(encoding, "replace" if is_text else "strict")
    if not text or "\0" in text or text.startswith("%PDF"):
        return left_out(f"The file {name}" if name else "A file")
    return join_parts([name, text])
