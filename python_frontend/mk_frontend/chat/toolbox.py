"""A request's tools: which the prompt lists, which it defines later, and which may be called."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import msgspec

from mk_frontend.chat.parser import Tools
from mk_frontend.limits import MAX_TOOLS

MODES = ("auto", "required", "none")


@dataclass
class Tool:
    function: dict[str, Any]
    """What the model reads: `name`, `parameters`, and whatever else the client gave."""
    strict: bool = False
    deferred: bool = False

    def __post_init__(self) -> None:
        self.function = {key: value for key, value in self.function.items() if value is not None}
        self.function.setdefault("parameters", {"type": "object", "properties": {}})

    @property
    def name(self) -> str:
        return self.function["name"]


class Toolbox:
    def __init__(self) -> None:
        self.listed: list[Tool] = []
        """The tools that are defined at the top of the prompt."""
        self._by_name: dict[str, Tool] = {}
        self._aliases: dict[str, set[str]] = {}
        self._loaded: set[str] = set()
        self._hosted: list[str] = []
        self._callable: Collection[str] = ()
        self._forced = False
        self._parallel = True

    def offer(self, tool: Tool, aliases: Collection[str] = ()) -> None:
        """`aliases` are other names by which a model may call it."""
        if not (tool.deferred and tool.name in self._by_name):
            self._by_name[tool.name] = tool
        for alias in aliases:
            self._aliases.setdefault(alias, set()).add(tool.name)
        if not tool.deferred:
            self.listed.append(tool)
        if max(len(self._by_name), len(self.listed)) > MAX_TOOLS:
            raise ValueError(f"A request may have at most {MAX_TOOLS} tools.")

    def leave_out(self, hosted: str) -> None:
        """Notes a tool that the API's own provider would run, or defines without a schema."""
        self._hosted.append(hosted)

    def load(self, name: str) -> str:
        """The text for a reference to a tool. Defining it there keeps the prompt's top cached."""
        tool = self._by_name.get(name)
        if tool is None:
            return f"[The tool {name} is not available.]"
        if not tool.deferred or name in self._loaded:
            return f"[The tool {name} is defined above.]"
        self._loaded.add(name)
        definition = msgspec.json.format(msgspec.json.encode(tool.function), indent=0)
        return f"You can now call this tool: {definition.decode()}"

    def resolve(self, name: str) -> str:
        """The tool's own name, if `name` is an alias of exactly one tool."""
        meant = self._aliases.get(name, ())
        return next(iter(meant)) if len(meant) == 1 and name not in self._by_name else name

    def is_default(self, name: str, parameter: str, value: Any) -> bool:
        schema = self._by_name[name].function["parameters"] if name in self._by_name else None
        for key in ("properties", parameter):
            schema = schema.get(key) if isinstance(schema, dict) else None
        return isinstance(schema, dict) and "default" in schema and schema["default"] == value

    def choose(
        self, mode: str, names: Collection[str] | None = None, parallel: bool = True
    ) -> None:
        """Applies `tool_choice`, once all tools are offered. `names` are those that it allows."""
        if mode not in MODES:
            raise ValueError(f"tool_choice must be auto, required, none or a tool, not {mode!r}.")
        if mode == "none":
            self.listed = []
            return
        names = names and list(map(self.resolve, names))
        self._check_choice(mode, names or ())
        self._callable = self._by_name.keys() if names is None else dict.fromkeys(names)
        self._forced, self._parallel = mode == "required", parallel
        # The model must see a deferred tool that it is told to call, or has no way to search for.
        searches = self.listed and not any("tool_search" in each for each in self._hosted)
        for name, tool in self._by_name.items():
            is_hidden = tool.deferred and name not in self._loaded
            if is_hidden and (not searches or (names is not None and name in self._callable)):
                self.listed.append(tool)

    def for_parser(self) -> Tools:
        tools = [self._by_name[name] for name in self._callable]
        schemas = {tool.name: tool.function["parameters"] for tool in tools}
        meant = {alias: self.resolve(alias) for alias in self._aliases}
        return Tools(
            schemas=schemas
            | {alias: schemas[name] for alias, name in meant.items() if name in schemas},
            strict={tool.name for tool in tools if tool.strict},
            forced=tuple(self._callable) if self._forced else (),
            parallel=self._parallel,
            narrowed=0 < len(tools) < len(self._by_name),
        )

    def _check_choice(self, mode: str, names: Collection[str]) -> None:
        if self._hosted and not self._by_name:
            # Without it, the model would make the results up.
            raise ValueError(f"This server cannot run {self._hosted[0]}, and tools has no other.")
        for name in names:
            if name in self._by_name:
                continue
            if any(each.startswith(name) for each in self._hosted):
                raise ValueError(f"tool_choice asks for {name}, which this server cannot run.")
            raise ValueError(f"tool_choice asks for {name}, which is not in tools.")
        if mode == "required" and not self._by_name:
            raise ValueError("tool_choice requires a call, but tools is empty.")
