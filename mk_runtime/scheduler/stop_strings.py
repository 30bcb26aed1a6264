"""Finds stop strings in a stream of tokens, at a cost per token that does not grow with it."""

from collections import deque
from collections.abc import Callable, Sequence

# What a token spells can depend on those before it. The detokenizer looks back as far.
CONTEXT_TOKENS = 5
# Past this many tokens, text that ends in U+FFFD counts as invalid, not as unfinished.
LONGEST_UNFINISHED_RUN = 64


class Speller:
    """Turns each token into the text that it adds."""

    def __init__(self, prompt: Sequence[int], text: Callable[[list[int]], str]) -> None:
        self._text = text
        self._context = list(prompt[-CONTEXT_TOKENS:])
        self._context_length = len(text(self._context))
        self._unfinished: list[int] = []

    def feed(self, token: int) -> tuple[str, bool]:
        """The text that is not yet final, and whether it now ends on a whole character."""
        self._unfinished.append(token)
        new = self._text(self._context + self._unfinished)[self._context_length :]
        if new.endswith("\ufffd") and len(self._unfinished) <= LONGEST_UNFINISHED_RUN:
            return new, False
        if new:
            self._context = self._unfinished
            self._context_length = len(self._text(self._context))
        self._unfinished = []
        return new, True


class StopStrings:
    def __init__(
        self, stops: Sequence[str], prompt: Sequence[int], text: Callable[[list[int]], str]
    ) -> None:
        self.safe_tokens = 0
        """How many of the tokens so far can be shown, since no stop string begins in them."""
        self._stops = stops
        self._speller = Speller(prompt, text)
        self._unfinished = 0
        self._held_text = ""
        self._held: deque[tuple[int, int]] = deque()
        """Runs of tokens that spell whole characters: how many, and where their text ends."""
        self._characters = 0

    def feed(self, token: int) -> str | None:
        """The stop string that this token completes. Of several, the one that begins first."""
        self._unfinished += 1
        new, is_final = self._speller.feed(token)
        text = self._held_text + new
        if found := [(text.index(stop), stop) for stop in self._stops if stop in text]:
            return min(found)[1]
        if is_final:
            self._commit(new)
        return None

    def _commit(self, new: str) -> None:
        self._characters += len(new)
        self._held.append((self._unfinished, self._characters))
        self._unfinished = 0

        text = self._held_text + new
        self._held_text = text[min(_possible_start(text, stop) for stop in self._stops) :]
        while self._held and self._held[0][1] <= self._characters - len(self._held_text):
            self.safe_tokens += self._held.popleft()[0]


def _possible_start(text: str, stop: str) -> int:
    """The first index from which `text` could go on to spell `stop`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
