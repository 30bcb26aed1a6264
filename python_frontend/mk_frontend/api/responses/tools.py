"""The tools of `/v1/responses`. The model sees each kind as a function."""

from dataclasses import dataclass

from sglang.srt.entrypoints.openai.responses_adapters import (
    custom_tool_description,
    custom_tool_parameters,
)

from mk_frontend.api.fields import objects, optional, required, string
from mk_frontend.api.tool_choice import qualified
from mk_frontend.chat.conversation import Json
from mk_frontend.chat.toolbox import Tool, Toolbox


@dataclass(frozen=True)
class Origin:
    """What the client calls a tool."""

    kind: str
    name: str
    namespace: str = ""


class ResponseTools(Toolbox):
    def __init__(self) -> None:
        super().__init__()
        self._origins: dict[str, Origin] = {}

    def add(self, tool: Json, deferred: bool = False) -> list[str]:
        """Returns the names of the functions that stand for it."""
        if tool.get("type") != "namespace":
            return self._add(tool, "", deferred, about="")
        namespace, about = required(tool, "name", str), string(tool, "description")
        names = []
        for member in objects(tool, "tools"):
            member = optional(member, "function", dict) or member
            names += self._add(member, namespace, deferred, about)
            about = ""  # Only the first member carries the namespace's description.
        return names

    def origin(self, name: str) -> Origin:
        """`name` is what the model wrote."""
        return self._origins.get(self.resolve(name)) or Origin("function", name)

    def _add(self, tool: Json, namespace: str, deferred: bool, about: str) -> list[str]:
        kind, description = string(tool, "type") or "function", optional(tool, "description", str)
        parameters = optional(tool, "parameters", dict)
        if kind == "tool_search" and tool.get("execution") == "client":
            name = kind
        elif kind in ("function", "custom"):
            name = required(tool, "name", str)
        else:
            self.leave_out(kind)
            return []
        if kind == "custom":
            description = custom_tool_description(description, optional(tool, "format", dict))
            parameters = custom_tool_parameters()
        if about:
            description = f"{description or ''}\n\nAbout the tools of {namespace}: {about}".lstrip()
        function = {
            "name": qualified(namespace, name),
            "description": description,
            "parameters": parameters,
        }
        deferred |= bool(optional(tool, "defer_loading", bool))
        offered = Tool(function, bool(optional(tool, "strict", bool)), deferred)
        self.offer(offered, aliases=(name, f"{namespace}.{name}") if namespace else ())
        self._origins[offered.name] = Origin(kind, name, namespace)
        return [offered.name]
