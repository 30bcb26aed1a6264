"""From a rendered chat to token ids, tokenising only what no earlier turn has held.

A tokenizer cuts its input at added tokens, such as turn markers, and encodes each piece by itself.
So the ids of a piece can be remembered.
"""

import itertools
import re
from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer

from mk_frontend.chat.escaping import ESCAPE, any_of, unescape
from mk_frontend.chat.lru import Lru

REMEMBERED_TOKENS = 2**20


class PromptEncoder:
    def __init__(self, tokenizer: Any) -> None:
        """Takes one of transformers' fast tokenizers."""
        # These calls also switch off any truncation or padding that tokenizer.json asks for.
        framed, bare = (tokenizer.encode("a", add_special_tokens=each) for each in (True, False))
        start = framed.index(bare[0])
        self._frame = framed[:start], framed[start + len(bare) :]

        self._full = full = tokenizer.backend_tokenizer
        self._plain = Tokenizer(full.model)  # It knows no added token.
        self._plain.normalizer, self._plain.pre_tokenizer = full.normalizer, full.pre_tokenizer
        added = full.get_added_tokens_decoder().values()
        self._split_at_added = _splitter(token.content for token in added)
        # These tokenizers treat a piece differently according to what stands beside it.
        reaches = any(token.lstrip or token.rstrip or token.single_word for token in added)
        cuts = [] if reaches or "Metaspace" in repr(full.pre_tokenizer) else added
        self._split = _splitter(token.content for token in cuts if not token.normalized)
        self._known = Lru[list[int]](REMEMBERED_TOKENS)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """The tokenizer's own ids, except that an escaped spelling is encoded as text."""
        pieces = self._split(text)
        distinct = list(dict.fromkeys(pieces))
        known = dict(zip(distinct, self._known.get_each(distinct), strict=True))
        new = self._encode_pieces([piece for piece in distinct if known[piece] is None])
        for piece, piece_ids in new.items():
            self._known.put(piece, piece_ids, len(piece_ids) + 1)
        before, after = self._frame if add_special_tokens else ([], [])
        ids = before.copy()
        for piece in pieces:
            ids += known[piece] or new.get(piece, ())
        ids += after
        return ids

    def _encode_pieces(self, pieces: list[str]) -> dict[str, list[int]]:
        runs = {piece: self._runs(piece) for piece in pieces}
        texts = list(itertools.chain.from_iterable(runs.values()))
        ordinary = [text for text in texts if ESCAPE not in text]
        escaped = [text for text in texts if ESCAPE in text]
        # A batch runs on several cores, and lets go of the GIL.
        encodings = [
            *self._full.encode_batch_fast(ordinary, add_special_tokens=False),
            *self._plain.encode_batch_fast(list(map(unescape, escaped)), add_special_tokens=False),
        ]
        ids = {text: each.ids for text, each in zip(ordinary + escaped, encodings, strict=True)}
        return {piece: [id for run in runs[piece] for id in ids[run]] for piece in pieces}

    def _runs(self, piece: str) -> list[str]:
        """Parts the escaped text from any added token that `_split` left in the piece."""
        if ESCAPE not in piece:
            return [piece]
        parts = itertools.groupby(self._split_at_added(piece), lambda part: ESCAPE in part)
        return ["".join(run) for _, run in parts]


def _splitter(tokens: Iterable[str]) -> Any:
    return re.compile(f"({any_of(filter(None, tokens))})").split
