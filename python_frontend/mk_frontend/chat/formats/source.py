"""A model's output, which a format can read as if all of it had already arrived.

A reader is a generator that yields whenever it needs text that has not come yet. It never sees
where the chunks end, so its result cannot depend on how the output was split.
"""

import functools
import io
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]

_BLANK = re.compile(r"\s*")
# Copying no more than this at a time keeps one large chunk from taking quadratic time.
_WINDOW = 256


def discard(text: str) -> None:
    pass


class Source:
    def __init__(self) -> None:
        self.position = 0
        """Of the next character. A reader may set it back to read a passage again."""
        self.ended = False
        self._text = io.StringIO(newline="")

    def append(self, text: str) -> None:
        self._text.seek(0, io.SEEK_END)
        self._text.write(text)

    def between(self, start: int, end: int) -> str:
        self._text.seek(start)
        return self._text.read(end - start)

    def since(self, start: int) -> str:
        return self.between(start, self.position)

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end of the output."""
        while not (character := self._ahead(1)) and not self.ended:
            yield
        return character

    def take(self) -> Reading[str]:
        character = yield from self.peek()
        self.position += len(character)
        return character

    def looking_at(self, *words: str) -> Reading[str]:
        """The first of `words` that comes next, or ""."""
        for word in words:
            while word.startswith(ahead := self._ahead(len(word))):
                if ahead == word:
                    return word
                if self.ended:
                    break
                yield
        return ""

    def accept(self, *words: str) -> Reading[str]:
        """Like `looking_at`, and moves past the word."""
        word = yield from self.looking_at(*words)
        self.position += len(word)
        return word

    def accept_spaced(self, *words: str) -> Reading[str]:
        """Like `accept`, with any blank space before the word. Stays put if no word comes."""
        start = self.position
        yield from self.skip_blank()
        if not (word := (yield from self.accept(*words))):
            self.position = start
        return word

    def accept_end(self) -> Reading[bool]:
        """Moves to the end of the output if only blank space is left."""
        start = self.position
        yield from self.skip_blank()
        if more := (yield from self.peek()):
            self.position = start
        return not more

    def span(self, characters: re.Pattern[str], emit: Emit = discard) -> Reading[None]:
        """Moves past a run of characters, given as a pattern such as `[a-z]*`."""
        while (yield from self.peek()):
            window = self._ahead(_WINDOW)
            run = match[0] if (match := characters.match(window)) else ""
            self.position += len(run)
            emit(run)
            if len(run) < len(window):
                return

    def skip_blank(self) -> Reading[None]:
        return self.span(_BLANK)

    def until(self, markers: tuple[str, ...], emit: Emit = discard) -> Reading[str]:
        """Moves up to the next marker and returns it, or to the end and returns ""."""
        while True:
            yield from self.span(_all_but_initials(markers), emit)
            if marker := (yield from self.looking_at(*markers)):
                return marker
            if not (character := (yield from self.take())):
                return ""
            emit(character)

    def _ahead(self, length: int) -> str:
        return self.between(self.position, self.position + length)


@functools.cache
def _all_but_initials(markers: tuple[str, ...]) -> re.Pattern[str]:
    initials = re.escape("".join({marker[0] for marker in markers}))
    return re.compile(f"[^{initials}]*" if markers else "(?s).*")
