"""Encodes and decodes with a tokenizer of transformers, releasing the GIL if it is a fast one."""

from collections.abc import Sequence
from typing import Any

TEXTS_A_CALL = 1024


def encode(
    tokenizer: Any, texts: Sequence[str], add_special_tokens: bool = True
) -> list[list[int]]:
    if not tokenizer.is_fast:
        return [tokenizer.encode(text, add_special_tokens=add_special_tokens) for text in texts]
    backend, ids = tokenizer.backend_tokenizer, []
    for start in range(0, len(texts), TEXTS_A_CALL):
        # Unlike transformers' call, this keeps no offsets and no spelling for each token.
        encodings = backend.encode_batch_fast(
            texts[start : start + TEXTS_A_CALL], add_special_tokens=add_special_tokens
        )
        ids += [each.ids for each in encodings]
    return ids


def decode(tokenizer: Any, rows: Sequence[list[int]], skip_special_tokens: bool) -> list[str]:
    if not tokenizer.is_fast:
        return [tokenizer.decode(ids, skip_special_tokens=skip_special_tokens) for ids in rows]
    return tokenizer.backend_tokenizer.decode_batch(rows, skip_special_tokens=skip_special_tokens)


def max_length(tokenizer: Any, context: int) -> int:
    most: int = tokenizer.model_max_length
    return most if most < 2**63 else context  # transformers writes 10**30 for none.
