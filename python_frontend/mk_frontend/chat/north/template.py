"""Renders North's chat template in time that is linear in the conversation.

For each tool result, the template searches every message for the call, and copies two lists. We
swap those passages for look-ups with the same outcome. The template is known by its SHA-256, and
any other is left alone.
"""

import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jinja2 import Environment, Undefined
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace
from transformers.utils.chat_template_utils import _compile_jinja_template

Messages = Sequence[Mapping[str, Any]]

_DIGEST = "d8366efb9f07c571da620ce6a924594fc52c80273a0fbb46a38b643972df95fd"
# The start and end of each slow passage, in characters, and what takes its place.
_SWAPS = [
    (2351, 2914, "{{ lookups.call_number(tool_call_id) }}"),  # the search for a result's call
    (6135, 6181, "{%- set _ = none %}"),  # the list of results that were shown
    (11647, 11694, "not lookups.is_shown(message.tool_call_id)"),  # the search of that list
    (11833, 11859, "lookups.messages_after(loop.index0)"),  # the copy of the later messages
    (11979, 12045, "set _ = lookups.mark_shown(msg.tool_call_id)"),  # the copy of that list
]


def shortcut(template: object, messages: Messages) -> dict[str, Any]:
    """Further arguments for `apply_chat_template`, if the template is North's."""
    changed = _with_lookups(template) if isinstance(template, str) else None
    return {} if changed is None else {"chat_template": changed, "lookups": _Lookups(messages)}


@functools.lru_cache(maxsize=4)
def _with_lookups(template: str) -> str | None:
    if hashlib.sha256(template.encode(errors="replace")).hexdigest() != _DIGEST:
        return None
    for start, end, swap in reversed(_SWAPS):
        template = template[:start] + swap + template[end:]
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
