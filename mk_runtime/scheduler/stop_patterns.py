"""Finds stop regexes in a stream of tokens, within an allowance of time."""

import time
from collections.abc import Callable, Sequence

import regex

from mk_frontend.garbage import no_collection
from mk_frontend.patterns import compile_pattern
from mk_runtime.scheduler.stop_strings import Speller

# The searches run on the scheduler's loop, so a request earns their time token by token.
SECONDS_A_TOKEN = 0.0005
MOST_SECONDS_SAVED = 0.1
# Finding where a match can still begin costs a second search, so it is done only this often.
SKIP_EVERY_CHARACTERS = 256


class StopPatterns:
    def __init__(
        self, patterns: Sequence[str], prompt: Sequence[int], text: Callable[[list[int]], str]
    ) -> None:
        self._compiled = {pattern: compile_pattern(pattern) for pattern in patterns}
        self._starts = dict.fromkeys(patterns, 0)
        """For each pattern, the first place in the text where a match may yet begin."""
        self._speller = Speller(prompt, text)
        self._text = ""
        self._skipped_at = 0
        self._allowance = MOST_SECONDS_SAVED

    def feed(self, token: int) -> str | None:
        """The first pattern that now matches. Raises TimeoutError once the allowance is spent."""
        new, is_final = self._speller.feed(token)
        text = self._text + new
        self._allowance = min(self._allowance + SECONDS_A_TOKEN, MOST_SECONDS_SAVED)
        for pattern in self._starts:
            if self._search(pattern, text):
                return pattern
        if is_final:
            self._text = text
            if len(text) >= self._skipped_at + SKIP_EVERY_CHARACTERS:
                self._skip_settled_text()
        return None

    def _skip_settled_text(self) -> None:
        # Staying one stretch behind keeps assertions about the end of the text out of it.
        for pattern in self._starts:
            begun = self._search(pattern, self._text, partial=True)
            self._starts[pattern] = (
                min(begun.start(), self._skipped_at) if begun else self._skipped_at
            )
        self._skipped_at = len(self._text)

    def _search(self, pattern: str, text: str, partial: bool = False) -> regex.Match | None:
        search, start = self._compiled[pattern].search, self._starts[pattern]
        while self._allowance > 0:
            with no_collection():  # One would be charged to this request.
                began = time.thread_time()
                try:
                    return search(text, start, partial=partial, timeout=MOST_SECONDS_SAVED)
                except TimeoutError:
                    continue  # That timeout counts every thread, so it may have come too soon.
                finally:
                    self._allowance -= time.thread_time() - began
        raise TimeoutError
