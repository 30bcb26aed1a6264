"""What a chat template can show, found by rendering small chats and looking at the result."""

import re
from dataclasses import dataclass
from typing import Any

from mk_frontend.chat.conversation import Json
from mk_frontend.chat.jinja import Render

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max", "ultra")
_MARK = re.compile(r"mark_\d")


@dataclass(frozen=True)
class Abilities:
    system: bool
    late_system: bool
    """A system message that is not the first message."""
    repeated_roles: bool
    """Two messages in a row from one side."""
    no_user: bool
    """A chat without any message of the user."""
    any_opening: bool
    """With tools, a chat whose first turn is not the user's."""
    names: bool
    """The `name` of a message's author."""
    tools: bool
    calls: bool
    """Calls and their results."""
    several_calls: bool
    text_with_calls: bool
    efforts: tuple[str, ...]

    def nearest_effort(self, effort: str | float) -> str | float | None:
        if self.efforts == EFFORTS or effort in self.efforts:
            return effort
        if isinstance(effort, float | int):
            level = effort * len(EFFORTS)
        elif effort in EFFORTS:
            level = EFFORTS.index(effort)
        else:
            return None
        higher_first = reversed(self.efforts)
        return min(higher_first, key=lambda each: abs(EFFORTS.index(each) - level), default=None)


def find_abilities(render: Render) -> Abilities:
    def rendered(messages: tuple[Json, ...], **variables: Any) -> str:
        try:
            given = {"messages": list(messages), "tools": None, "add_generation_prompt": True}
            return render(given | variables)
        except ValueError:
            return ""

    def shows(*messages: Json, **variables: Any) -> bool:
        """Whether every mark in the messages comes out, in order."""
        shown = dict.fromkeys(_MARK.findall(rendered(messages, **variables)))
        return list(shown) == _MARK.findall(repr(messages))

    schema = {"type": "object", "properties": {}}
    function = {"name": "probed_tool", "description": "", "parameters": schema}
    tools = [{"type": "function", "function": function}]
    system, user, answer = _says("system", 0), _says("user", 1), _says("assistant", 2)
    one_call = _calls("", 3), _result(3, 4)
    calls = shows(user, *one_call, tools=tools)
    opening = one_call if calls else (answer,)
    return Abilities(
        system=shows(system, user),
        late_system=shows(system, user, answer, _says("system", 3), _says("user", 4)),
        repeated_roles=shows(user, _says("user", 2)),
        no_user=shows(system, tools=tools),
        any_opening=shows(*opening, user, tools=tools),
        names="probed_name" in rendered((user | {"name": "probed_name"},)),
        tools="probed_tool" in rendered((user,), tools=tools),
        calls=calls,
        several_calls=shows(user, _calls("", 3, 4), _result(3, 5), _result(4, 6), tools=tools),
        text_with_calls=shows(user, _calls("mark_2", 3), _result(3, 4), tools=tools),
        efforts=tuple(each for each in EFFORTS if shows(user, reasoning_effort=each)),
    )


def _says(role: str, mark: int) -> Json:
    return {"role": role, "content": f"mark_{mark}"}


def _calls(text: str, *marks: int) -> Json:
    functions = {mark: {"name": f"mark_{mark}", "arguments": {}} for mark in marks}
    calls = [
        {"id": f"call0000{n}", "type": "function", "function": f} for n, f in functions.items()
    ]
    return {"role": "assistant", "content": text, "tool_calls": calls}


def _result(call: int, mark: int) -> Json:
    return _says("tool", mark) | {"tool_call_id": f"call0000{call}"}
