"""Renders North's chat template in time that is linear in the conversation.

For each tool result, the template searches every message for the call, and copies two lists. We
swap those passages for look-ups with the same outcome. A template that lacks any of them, to the
letter, is left alone.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jinja2 import Environment, Undefined
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace
from transformers.utils.chat_template_utils import _compile_jinja_template

Messages = Sequence[Mapping[str, Any]]

_SEARCH_FOR_THE_CALL = """
    {%- set counter = namespace(value=0) %}
    {%- set tool_call_id_seen = namespace(value=false) %}
    {%- for msg in messages %}
        {%- if msg.tool_calls %}
            {%- for tool_call in msg.tool_calls %}
                {%- if tool_call.id == tool_call_id and not tool_call_id_seen.value -%}
                    {{ counter.value }}
                    {%- set tool_call_id_seen.value = true %}
                {%- endif %}
                {%- set counter.value = counter.value + 1 %}
            {%- endfor %}
        {%- endif %}
    {%- endfor %}
"""
_SWAPS = {
    _SEARCH_FOR_THE_CALL: "{{ lookups.call_number(tool_call_id) }}",
    "messages[loop.index0 + 1:]": "lookups.messages_after(loop.index0)",
    "{%- set tool_ids_seen = namespace(value=[]) %}": "{%- set _ = none %}",
    "message.tool_call_id not in tool_ids_seen.value": "not lookups.is_shown(message.tool_call_id)",
    "set tool_ids_seen.value = tool_ids_seen.value + [msg.tool_call_id]": (
        "set _ = lookups.mark_shown(msg.tool_call_id)"
    ),
}


def shortcut(template: object, messages: Messages) -> dict[str, Any]:
    """Further arguments for `apply_chat_template`, if the template is North's."""
    changed = _with_lookups(template) if isinstance(template, str) else None
    return {} if changed is None else {"chat_template": changed, "lookups": _Lookups(messages)}


@functools.lru_cache(maxsize=4)
def _with_lookups(template: str) -> str | None:
    if "lookups" in template or any(template.count(passage) != 1 for passage in _SWAPS):
        return None
    for passage, swap in _SWAPS.items():
        template = template.replace(passage, swap)
    if "tool_ids_seen" in template or "set messages" in template:
        return None
    # transformers keeps each compiled template, with an environment of its own.
    environment = _compile_jinja_template(template).environment
    _read_fields_directly(environment)
    _call_macros_directly(environment)
    return template


def _read_fields_directly(environment: Environment) -> None:
    """Most of Jinja's time goes on failing to find `role` as an attribute of a dict, and on
    finding that `loop.last` is safe to read."""
    in_general, dict_attributes = environment.getattr, frozenset(dir(dict))

    def read(obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in dict_attributes:
            return obj[attribute] if attribute in obj else Undefined(obj=obj, name=attribute)
        is_public = type(obj) in (LoopContext, Namespace, _Lookups) and attribute[0] != "_"
        if is_public and (value := getattr(obj, attribute, None)) is not None:
            return value
        return in_general(obj, attribute)

    environment.getattr = read  # type: ignore[method-assign]


def _call_macros_directly(environment: SandboxedEnvironment) -> None:
    """The sandbox would search each macro and look-up for marks that none of them has."""
    in_general = environment.call

    def call(context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is Macro or type(getattr(function, "__self__", None)) is _Lookups:
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            return function(*args, **kwargs)
        return in_general(context, function, *args, **kwargs)

    environment.call = call  # type: ignore[method-assign]


class _Lookups:
    """For one rendering of `messages`."""

    def __init__(self, messages: Messages) -> None:
        self._messages = messages
        self._shown: set[object] = set()
        self._numbers: dict[object, int] = {}
        calls = (call for message in messages for call in message.get("tool_calls") or ())
        for number, call in enumerate(calls):
            # To Jinja, a missing id equals another missing id.
            self._numbers.setdefault(call.get("id", Undefined()), number)

    def call_number(self, call_id: object) -> int | str:
        return self._numbers.get(call_id, "")

    def messages_after(self, index: int) -> Iterator[Mapping[str, Any]]:
        return (self._messages[later] for later in range(index + 1, len(self._messages)))

    def is_shown(self, call_id: object) -> bool:
        return call_id in self._shown

    def mark_shown(self, call_id: object) -> None:
        self._shown.add(call_id)
