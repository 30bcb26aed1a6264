"""From a rendered chat to token ids, tokenising only what no earlier turn has held.

A tokenizer cuts its input at added tokens, such as turn markers, and encodes each piece by itself.
So the ids of a piece can be remembered.
"""

import contextlib
import functools
import itertools
import re
import threading
from collections.abc import Callable, Iterable
from typing import Any

from tokenizers import Tokenizer

from mk_frontend.chat.escaping import ESCAPE, any_of, unescape
from mk_frontend.chat.lru import Lru
from mk_frontend.http.offload import ONE_AT_A_TIME_FROM_BYTES
from mk_frontend.http.refusals import check_text_size
from mk_frontend.tokenizer import encode

REMEMBERED_TOKENS = 2**20
EncodeBatch = Callable[[list[str]], list[list[int]]]


class PromptEncoder:
    def __init__(self, tokenizer: Any) -> None:
        # The frame is what the tokenizer adds around a text, such as BOS.
        # These calls also switch off any truncation or padding that tokenizer.json asks for.
        framed, bare = (tokenizer.encode("a", add_special_tokens=each) for each in (True, False))
        start = framed.index(bare[0])
        self._frame = framed[:start], framed[start + len(bare) :]

        added = tokenizer.added_tokens_decoder.values()
        self._split_at_added = _splitter(token.content for token in added)
        cuts = added if _encodes_pieces_alone(tokenizer) else ()
        self._split = _splitter(token.content for token in cuts if not token.normalized)
        self._encode_ordinary, self._encode_as_text = _batch_encoders(tokenizer)
        self._large_job = threading.Lock()
        self._known = Lru[list[int]](REMEMBERED_TOKENS)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """The tokenizer's own ids, except that an escaped spelling is encoded as text."""
        check_text_size(text)
        pieces = self._split(text)
        distinct = list(dict.fromkeys(pieces))
        found = zip(distinct, self._known.get_each(distinct), strict=True)
        known = {piece: piece_ids for piece, piece_ids in found if piece_ids is not None}
        missing = [piece for piece in distinct if piece not in known]
        is_large = check_text_size(*missing) >= ONE_AT_A_TIME_FROM_BYTES
        with self._large_job if is_large else contextlib.nullcontext():
            new = self._encode_pieces(missing)
        for piece, piece_ids in new.items():
            self._known.put(piece, piece_ids, len(piece_ids) + 1)
        known |= new
        before, after = self._frame if add_special_tokens else ([], [])
        ids = before.copy()
        for piece in pieces:
            ids += known[piece]
        ids += after
        return ids

    def _encode_pieces(self, pieces: list[str]) -> dict[str, list[int]]:
        runs = {piece: self._runs(piece) for piece in pieces}
        texts = list(itertools.chain.from_iterable(runs.values()))
        ordinary = [text for text in texts if ESCAPE not in text]
        escaped = [text for text in texts if ESCAPE in text]
        encoded = self._encode_ordinary(ordinary) + self._encode_as_text([*map(unescape, escaped)])
        ids = dict(zip(ordinary + escaped, encoded, strict=True))
        return {piece: [id for run in runs[piece] for id in ids[run]] for piece in pieces}

    def _runs(self, piece: str) -> list[str]:
        """Separates escaped text from any real added token that `_split` left in the piece."""
        if ESCAPE not in piece:
            return [piece]
        parts = itertools.groupby(self._split_at_added(piece), lambda part: ESCAPE in part)
        return ["".join(run) for _, run in parts]


def _encodes_pieces_alone(tokenizer: Any) -> bool:
    """Some tokenizers treat a piece differently according to what stands beside it."""
    added = tokenizer.added_tokens_decoder.values()
    reaches_into_text = any(each.lstrip or each.rstrip or each.single_word for each in added)
    if reaches_into_text or not tokenizer.is_fast:
        return False
    return "Metaspace" not in repr(tokenizer.backend_tokenizer.pre_tokenizer)


def _batch_encoders(tokenizer: Any) -> tuple[EncodeBatch, EncodeBatch]:
    """The first encoder recognises added tokens, and the second reads their spelling as text."""
    ordinary = functools.partial(encode, tokenizer, add_special_tokens=False)
    if not tokenizer.is_fast:  # It came with --trust-remote-code.
        options = {"add_special_tokens": False, "split_special_tokens": True}
        return ordinary, lambda texts: [tokenizer.encode(text, **options) for text in texts]
    full = tokenizer.backend_tokenizer
    plain = Tokenizer(full.model)
    plain.normalizer, plain.pre_tokenizer = full.normalizer, full.pre_tokenizer
    return ordinary, lambda texts: [each.ids for each in plain.encode_batch_fast(texts)]


def _splitter(tokens: Iterable[str]) -> Callable[[str], list[str]]:
    return re.compile(f"({any_of(filter(None, tokens))})").split
