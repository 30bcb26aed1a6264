"""Keeps a client's text from being read as control tokens.

Before the template runs, the first character of each token's spelling is replaced by an escape. The
encoder puts it back only after it has found the template's own tokens.
"""

import itertools
import re
from collections.abc import Iterable
from typing import Any

# Unicode reserves these characters for a program's internal use. A client's own get escaped too.
ESCAPE = "\ufdd0"
BLANK = "\ufdd1"
"""Removed after rendering. It keeps a template from seeing an empty text, or a marker in one."""
JOIN = "\ufdd2"
"""Ends a message that is one turn with the next."""
CUT = "\ufdd3"
"""Ends a prefill, and with it the prompt."""

_RESERVED = re.compile(f"[{ESCAPE}-{CUT}]")
_ESCAPED = re.compile(ESCAPE + "([0-9a-f]{6})")


class Escaper:
    def __init__(self, tokens: Iterable[str]) -> None:
        tokens = sorted(filter(str.strip, tokens))
        tags = (token[1:-1] for token in tokens if token[0] == "<" and token[-1] == ">")
        self._tag_names = {name for tag in tags for name in (tag, tag.removeprefix("/")) if name}
        by_first = itertools.groupby(tokens, lambda token: token[0])
        starts = [f"{re.escape(c)}(?={any_of(t[1:] for t in group)})" for c, group in by_first]
        self._starts = re.compile("|".join(starts) or any_of([]))

    def text(self, text: str) -> str:
        if not text.isascii():
            text = _RESERVED.sub(_escape, text)
        return self._starts.sub(_escape, text)

    def json(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {self.name(key): self.json(each) for key, each in value.items()}
        return [self.json(each) for each in value] if isinstance(value, list) else value

    def name(self, name: str) -> str:
        """Qwen's XML puts names into tags, whose brackets could complete a token's spelling."""
        escaped = self.text(name + ">").removesuffix(">")
        if escaped.partition(">")[0] in self._tag_names:
            return f"{ESCAPE}{ord(escaped[0]):06x}{escaped[1:]}"
        return escaped


def unescape(text: str) -> str:
    return _ESCAPED.sub(lambda match: chr(int(match[1], 16)), text)


def any_of(words: Iterable[str]) -> str:
    """A regex for the longest of `words`. It is a trie, so a thousand cost no more than a few."""
    unique = sorted(set(words))
    branches = [
        re.escape(first) + any_of(word[1:] for word in group) if first else ""
        for first, group in itertools.groupby(unique, lambda word: word[:1])
    ]
    if len(branches) == 1:
        return branches[0]
    return f"(?:{'|'.join(reversed(branches))})" if branches else "(?!)"


def _escape(match: re.Match[str]) -> str:
    return f"{ESCAPE}{ord(match[0]):06x}"
