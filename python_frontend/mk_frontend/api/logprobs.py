"""Spells the tokens of logprobs. Entries are serialised one by one, so no call hogs the GIL."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import orjson
from transformers.convert_slow_tokenizer import bytes_to_unicode

Scored = tuple[float | None, int, Any]
"""SGLang's form: the logprob, the token's id, and its text if asked for."""
Position = tuple[Scored, Sequence[Scored] | None]
"""A token, and the likeliest tokens in its place."""

_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


@dataclass(frozen=True, slots=True)
class Token:
    text: str
    data: bytes
    is_special: bool


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._special = {id for id, each in tokenizer.added_tokens_decoder.items() if each.special}
        self.token = functools.cache(self._token)

    def entries(self, positions: Sequence[Position]) -> list[orjson.Fragment]:
        """In the form of `/v1/chat/completions` and `/v1/responses`."""
        return [
            serialised(self._entry(chosen) | {"top_logprobs": list(map(self._entry, top or ()))})
            for chosen, top in positions
        ]

    def _entry(self, scored: Scored) -> dict[str, Any]:
        token = self.token(scored[1])
        return {"token": token.text, "bytes": list(token.data), "logprob": scored[0]}

    def _token(self, id: int) -> Token:
        text = self._tokenizer.decode([id])
        data = text.encode()
        if "\ufffd" in text:  # The token holds a part of a character.
            piece = self._tokenizer.convert_ids_to_tokens(id)
            if fallback := _FALLBACK_BYTE.fullmatch(piece):
                data = bytes.fromhex(fallback[1])
            elif all(character in _BYTE_OF for character in piece):
                data = bytes(map(_BYTE_OF.__getitem__, piece))
        return Token(text, data, id in self._special)


def serialised(value: Any) -> orjson.Fragment:
    # Not orjson.dumps, which refuses integers beyond 64 bits and returns an oversized buffer.
    return orjson.Fragment(msgspec.json.encode(value))
