"""Reads `tool_choice`, in the forms of both of OpenAI's routes."""

from mk_frontend.api.fields import objects, optional, string
from mk_frontend.chat.conversation import Json
from mk_frontend.chat.toolbox import MODES, Toolbox


def choose(body: Json, tools: Toolbox, parallel: bool) -> None:
    choice = body.get("tool_choice") or "auto"
    if not isinstance(choice, dict):
        tools.choose(str(choice), parallel=parallel)
    elif choice.get("type") in MODES:
        tools.choose(choice["type"], parallel=parallel)
    elif choice.get("type") == "allowed_tools":
        allowed = optional(choice, "allowed_tools", dict) or choice
        names = list(map(_chosen_name, objects(allowed, "tools")))
        tools.choose(string(allowed, "mode") or "auto", names, parallel)
    else:
        tools.choose("required", [_chosen_name(choice)], parallel=False)


def _chosen_name(choice: Json) -> str:
    """A hosted tool goes by its type."""
    name = string(optional(choice, "function", dict) or choice, "name")
    return qualified(string(choice, "namespace"), name) or string(choice, "type")


def qualified(namespace: str, name: str) -> str:
    """The name by which the model knows a tool of a namespace. `functions` is the default one."""
    return name if namespace in ("", "functions") else f"{namespace.rstrip('_')}__{name}"
