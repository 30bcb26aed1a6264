"""The types that describe how a model writes its thinking and its calls."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from mk_frontend.chat.events import EventWriter
from mk_frontend.chat.formats.source import Reading, Source

Schema = Mapping[str, Any]
Grammar = dict[str, Any]
"""The `format` of one of xgrammar's structural tags."""


@dataclass(frozen=True)
class Tools:
    """What a request lets the model call. With no schemas, a call is read as text."""

    schemas: Mapping[str, Schema] = field(default_factory=dict)
    strict: Collection[str] = ()
    forced: Collection[str] = ()
    """The answer must be a call to one of these."""
    parallel: bool = True
    narrowed: bool = False
    """Whether the prompt lists further tools, which the model may not call."""

    @property
    def need_grammar(self) -> bool:
        return bool(self.forced or self.strict or self.narrowed)

    def constrains(self, name: str) -> bool:
        """Whether a grammar holds this tool's arguments to its schema."""
        return name in self.forced or name in self.strict


def read_plain_text(
    source: Source, out: EventWriter, openers: tuple[str, ...], prefilled: bool
) -> Reading[str]:
    """Reads the answer up to one of `openers`, and returns that, or "" at the end."""
    return source.until(openers, out.text)


@dataclass(frozen=True)
class ThinkingFormat:
    start: str
    end: str
    padding: str = ""
    """What the template writes once inside each marker, and twice after `end`."""
    always: bool = False
    """Whether the output begins as thinking even if neither it nor the prompt has `start`."""
    other_ends: tuple[str, ...] = ()
    """Besides a call, what begins the answer if the model forgets `end`."""
    special_tokens: bool = False
    """Whether the markers may be special tokens, which the detokenizer would drop."""
    read_text: Callable[[Source, EventWriter, tuple[str, ...], bool], Reading[str]] = (
        read_plain_text
    )

    def is_closed_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.end)

    def is_open_after(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.start) or (
            self.always and not self.is_closed_by(prompt)
        )


@dataclass(frozen=True)
class CallFormat:
    openers: tuple[str, ...]
    """Where a call may begin. Each includes the blank space that the template writes before it."""
    read: Callable[[Source, EventWriter, Tools], Reading[bool]]
    """Reads blank space and a call. If there is none, it writes nothing and returns False."""
    grammar: Callable[[Tools], Grammar] | None
    bare: bool = False
    """Whether a call at the start of the answer needs no opener."""
