"""The grammar that forces a tool call, or holds strict tools to their schemas."""

import json
from collections.abc import Sequence
from typing import Any

from xgrammar import StructuralTag

from mk_frontend.chat.north.markers import Marker

Format = dict[str, Any]

# Bounded, so that a model which is forced to call cannot write blank space for ever.
_SPACE = r"[ \n]{0,8}"
_CALL_START = _SPACE + r'\{"tool_call_id": "[0-9]{1,6}", "tool_name": '
_ANY_OBJECT = {"type": "object", "additionalProperties": True}


def action_grammar(
    tools: Sequence[Any], choice: Any, covers_thinking: bool, parallel: bool
) -> StructuralTag:
    """`choice` is "auto", "required", or SGLang's `ToolChoice`, which asks for exactly one call."""
    functions = [tool.function for tool in tools]
    if not isinstance(choice, str):
        functions = [each for each in functions if each.name == choice.function.name]
        parallel = False
    forced = choice != "auto"

    named = {"type": "or", "elements": [_name_and_arguments(each, forced) for each in functions]}
    call = _sequence(_regex(_CALL_START), named, _text("}"))
    more = [{"type": "star", "content": _sequence(_text(","), call)}] if parallel else []
    calls = _sequence(_text("["), call, *more, _regex(_SPACE + r"\]"))
    answer = _tag(Marker.START_ACTION.value, calls, Marker.END_ACTION)
    if not forced:
        answer = {
            "type": "triggered_tags",
            "triggers": [Marker.START_ACTION.value],
            "tags": [answer],
            "stop_after_first": True,
        }
    if covers_thinking:
        answer = _sequence(_tag("", {"type": "any_text"}, Marker.END_THINKING), answer)
    return StructuralTag.model_validate({"format": answer})


def _name_and_arguments(function: Any, forced: bool) -> Format:
    schema = function.parameters if forced or function.strict else None
    name = json.dumps(function.name, ensure_ascii=False)
    arguments = {"type": "json_schema", "json_schema": schema or _ANY_OBJECT}
    return _sequence(_text(f'{name}, "parameters": '), arguments)


def _tag(begin: str, content: Format, end: Marker) -> Format:
    return {"type": "tag", "begin": begin, "content": content, "end": end.value}


def _sequence(*elements: Format) -> Format:
    return {"type": "sequence", "elements": list(elements)}


def _text(value: str) -> Format:
    return {"type": "const_string", "value": value}


def _regex(pattern: str) -> Format:
    return {"type": "regex", "pattern": pattern}
