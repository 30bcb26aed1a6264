"""Renders North's chat template in time that is linear in the conversation.

For each tool result, the template searches all messages for the call's number, searches a list of
the results that it has shown, and copies the later messages. We know it by its variables' names.
"""

from typing import Any

from jinja2 import nodes
from jinja2.utils import Namespace

from mk_frontend.chat.conversation import Json

_RENUMBERS = "regen_tool_call_ids"
_SHOWN = "tool_ids_seen"


def make_linear(tree: nodes.Template) -> bool:
    """Returns whether the template is North's. If so, it must be given `variables`."""
    found = tree.find_all(nodes.Assign)
    assigned = {node.target.name: node for node in found if isinstance(node.target, nodes.Name)}
    if _RENUMBERS not in assigned or _SHOWN not in assigned:
        return False
    assigned[_SHOWN].node = nodes.Name("_shown_results", "load")
    return True


def variables(given: Json) -> Json:
    messages = given["messages"]
    if given.get(_RENUMBERS, True):
        # The template makes up a call of its own for documents.
        messages = _numbered(messages, first=1 if given.get("documents") else 0)
    return given | {
        "messages": _LazyTails(messages),
        "tools": given["tools"] or [],  # With documents, the template fails on None.
        _RENUMBERS: False,
        "_shown_results": Namespace(value=_GrowingSet()),
    }


def _numbered(messages: list[Json], first: int) -> list[Json]:
    """A result gets the number of the latest call with its id."""
    numbered, numbers, count = [], {}, first
    for message in messages:
        if "tool_calls" in message:
            calls = []
            for call in message["tool_calls"]:
                numbers[call["id"]] = number = str(count)
                calls.append(call | {"id": number})
                count += 1
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            message = message | {"tool_call_id": _Id(numbers.get(message["tool_call_id"], ""))}
        numbered.append(message)
    return numbered


class _Id:
    """Equals only itself, since the template skips a result whose id it has met before."""

    def __init__(self, number: str) -> None:
        self._number = number

    def __str__(self) -> str:
        return self._number


class _GrowingSet(set[Any]):
    """Stands in for the list of shown results, to which the template adds with `+`."""

    def __add__(self, more: list[Any]) -> "_GrowingSet":
        self.update(more)
        return self


class _LazyTails(list[Json]):
    """A slice copies nothing. The template takes all later messages, and reads only a few."""

    def __getitem__(self, index: Any) -> Any:
        get = super().__getitem__
        if isinstance(index, slice):
            return map(get, range(len(self))[index])
        return get(index)
