"""North's markers, and how to find them in text that arrives in pieces."""

import re
from enum import Enum


class Marker(Enum):
    START_THINKING = "<|START_THINKING|>"
    END_THINKING = "<|END_THINKING|>"
    START_TEXT = "<|START_TEXT|>"
    END_TEXT = "<|END_TEXT|>"
    START_ACTION = "<|START_ACTION|>"
    END_ACTION = "<|END_ACTION|>"
    END_OF_TURN = "<|END_OF_TURN_TOKEN|>"


Segment = str | Marker

_MARKER = re.compile("({})".format("|".join(re.escape(marker.value) for marker in Marker)))
_BEGINNINGS = {marker.value[:n] for marker in Marker for n in range(1, len(marker.value))}


class Splitter:
    """Holds back only an ending that may be the beginning of a marker."""

    def __init__(self) -> None:
        self._held = ""

    def feed(self, text: str, last: bool) -> list[Segment]:
        text, self._held = self._held + text, ""
        if not last and (start := text.rfind("<")) >= 0 and text[start:] in _BEGINNINGS:
            text, self._held = text[:start], text[start:]
        parts = enumerate(_MARKER.split(text))
        return [Marker(part) if index % 2 else part for index, part in parts if part]


class Prose:
    """Joins an answer's pieces, without its markers or the blank space between its blocks."""

    def __init__(self) -> None:
        self._between_blocks = True
        self._blank: list[str] = []

    def add(self, segment: Segment) -> str:
        if isinstance(segment, Marker):
            self._between_blocks = segment is not Marker.START_TEXT
            self._blank.clear()
            return ""
        if not self._between_blocks:
            return segment
        self._blank.append(segment)
        if segment.isspace():
            return ""
        self._between_blocks = False  # A bare answer, as JSON mode gives.
        return "".join(self._blank)


def spelling(segment: Segment) -> str:
    return segment.value if isinstance(segment, Marker) else segment
