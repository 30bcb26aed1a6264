"""What the parser finds in a model's output. Each route turns these into its own reply."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class CallStart:
    """Always comes with the beginning of its arguments: clients would run a call that has none."""

    index: int
    name: str


@dataclass(frozen=True)
class CallArguments:
    """A piece of JSON. Nothing is repaired, so no client can run a call that was cut off."""

    index: int
    text: str


@dataclass(frozen=True)
class CallEnd:
    """Only for a call that the model finished."""

    index: int


Event = Reasoning | Text | CallStart | CallArguments | CallEnd


class EventWriter:
    """Collects events, and joins neighbouring pieces of the same kind."""

    def __init__(self) -> None:
        self.calls = 0
        self._events: list[Event] = []
        self._kind: type[Reasoning | Text | CallArguments] = Text
        self._pieces: list[str] = []

    def reasoning(self, text: str) -> None:
        self._add(Reasoning, text)

    def text(self, text: str) -> None:
        self._add(Text, text)

    def start_call(self, name: str) -> None:
        self._join()
        self._events.append(CallStart(self.calls, name))
        self.calls += 1

    def arguments(self, text: str) -> None:
        self._add(CallArguments, text)

    def end_call(self) -> None:
        self._join()
        self._events.append(CallEnd(self.calls - 1))

    def take(self) -> list[Event]:
        self._join()
        events, self._events = self._events, []
        return events

    def _add(self, kind: type[Reasoning | Text | CallArguments], text: str) -> None:
        if text:
            if kind is not self._kind:
                self._join()
                self._kind = kind
            self._pieces.append(text)

    def _join(self) -> None:
        if text := "".join(self._pieces):
            self._pieces.clear()
            if issubclass(self._kind, CallArguments):
                self._events.append(CallArguments(self.calls - 1, text))
            else:
                self._events.append(self._kind(text))
