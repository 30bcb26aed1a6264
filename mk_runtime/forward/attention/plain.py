"""Paged attention in plain PyTorch, tile by tile so that memory does not grow with context."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mk_runtime.cache.groups import CacheGroup
from mk_runtime.forward.batch import Chunk, first_visible
from mk_runtime.models.spec import Attention
from mk_runtime.sizes import PAGE_TOKENS, pages_for

_TILE_QUERIES = 256
_TILE_KEYS = 2048


class PlainAttention:
    """The attention of one cache group's layers."""

    def __init__(self, group: CacheGroup, index: int, device: torch.device) -> None:
        self._group = index
        self._window, self._first_key = group.attention.window, group.attention.first_key
        self._device = device
        self._planned: list[tuple[Chunk, Tensor]] = []

    @staticmethod
    def scratch_bytes(mixer: Attention) -> int:
        scores = mixer.query_heads * _TILE_QUERIES * _TILE_KEYS
        keys = mixer.kv_heads * (_TILE_KEYS + PAGE_TOKENS) * mixer.head_size
        return 4 * (3 * scores + 6 * keys)

    def warm_up(self, keys: Tensor, values: Tensor) -> None:
        """There is nothing to compile."""

    def plan(self, chunks: Sequence[Chunk]) -> None:
        self._planned = [
            (chunk, torch.tensor(chunk.pages[self._group], device=self._device)) for chunk in chunks
        ]

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        outputs = []
        by_chunk = queries.split([len(chunk.tokens) for chunk, _ in self._planned])
        for (chunk, table), own in zip(self._planned, by_chunk, strict=True):
            for row in range(0, len(own), _TILE_QUERIES):
                tile = own[row : row + _TILE_QUERIES]
                outputs.append(self._attend(tile, chunk.start + row, table, keys, values))
        return torch.cat(outputs)

    def _attend(
        self, queries: Tensor, start: int, table: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        count, _, head_size = queries.shape
        kv_heads, end = keys.shape[1], start + count
        grouped = (
            (queries.float() * head_size**-0.5).transpose(0, 1).reshape(kv_heads, -1, head_size)
        )
        # Tiles merge by log-sum-exp, so one in which a query sees no key gets no weight.
        oldest = max(first_visible(start, self._window), min(self._first_key, start))
        merged: tuple[Tensor, Tensor] | None = None
        for stop in range(end, oldest, -_TILE_KEYS):
            span = range(max(stop - _TILE_KEYS, oldest), stop)
            scores = grouped @ _gather(keys, table, span).mT
            if count > 1:
                hidden = self._hidden_keys(range(start, end), span)
                scores.view(-1, count, len(span)).masked_fill_(hidden, torch.finfo().min)
            output = scores.softmax(-1) @ _gather(values, table, span)
            if end - oldest <= _TILE_KEYS:
                break
            lse = scores.logsumexp(-1, keepdim=True)
            if merged is not None:
                output = output.lerp(merged[0], (merged[1] - lse).sigmoid())
                lse = lse.logaddexp(merged[1])
            merged = output, lse
        return output.view(-1, count, head_size).transpose(0, 1).to(queries.dtype)

    def _hidden_keys(self, queries: range, keys: range) -> Tensor:
        def numbers(span: range) -> Tensor:
            return torch.arange(span.start, span.stop, device=self._device)

        age = numbers(queries)[:, None] - numbers(keys)
        return age < 0 if self._window is None else (age < 0) | (age >= self._window)


def _gather(cache: Tensor, table: Tensor, span: range) -> Tensor:
    """`[head, position, dim]` in float32, cut exactly, since a page's unused end holds anything."""
    first_page, offset = divmod(span.start, PAGE_TOKENS)
    pages = cache.transpose(0, 1)[:, table[first_page : pages_for(span.stop)]]
    return pages.flatten(1, 2)[:, offset : offset + len(span)].float()
