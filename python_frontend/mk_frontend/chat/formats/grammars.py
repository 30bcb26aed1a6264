"""The parts of xgrammar's structural tags, from which each format builds its grammar."""

import json
from collections.abc import Callable
from typing import Any

from mk_frontend.chat.formats.base import Grammar, Tools

ANY_TEXT = {"type": "any_text"}
_ANY_OBJECT = {"type": "object", "additionalProperties": True}


def any_tool(tools: Tools, spell: Callable[[str], str], **style: Any) -> Grammar:
    """`spell(name)` and then that tool's arguments, for any tool that may be called."""

    def call(name: str) -> Grammar:
        schema = (tools.constrains(name) and tools.schemas[name]) or _ANY_OBJECT
        return sequence(spell(name), {"type": "json_schema", "json_schema": schema, **style})

    return either(*map(call, tools.forced or tools.schemas))


def any_json_tool(tools: Tools, arguments_key: str) -> Grammar:
    """A call in JSON, from the value of its name to its closing brace."""

    def spell(name: str) -> str:
        return f'{json.dumps(name, ensure_ascii=False)}, "{arguments_key}": '

    return sequence(any_tool(tools, spell), "}")


def calls(tools: Tools, call: Grammar, separator: str) -> Grammar:
    """One call, or several if the request allows that."""
    more = {"type": "star", "content": sequence(separator, call)}
    return sequence(call, more) if tools.parallel else call


def text_with(call: Grammar, repeats: bool) -> Grammar:
    """Any text, in which the beginning of the tag `call` must be followed by the rest of it."""
    return {
        "type": "triggered_tags",
        "triggers": [call["begin"]],
        "tags": [call],
        "stop_after_first": not repeats,
    }


def tag(begin: str, content: Grammar, end: str) -> Grammar:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def sequence(*parts: Grammar | str) -> Grammar:
    elements = [
        {"type": "const_string", "value": part} if isinstance(part, str) else part for part in parts
    ]
    return {"type": "sequence", "elements": elements}


def either(*choices: Grammar) -> Grammar:
    return {"type": "or", "elements": list(choices)}


def regex(pattern: str) -> Grammar:
    return {"type": "regex", "pattern": pattern}
