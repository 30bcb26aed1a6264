"""Decodes through the layer-by-layer forward pass, on the caller's thread."""

import math
import time
from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import torch
from torch import Tensor

from mk_runtime.cache.pools import PAGE_TOKENS, ByPool
from mk_runtime.decode.adjust import adjust
from mk_runtime.decode.interface import NO_GUESS, Emitted, Mask, Row, Sampled
from mk_runtime.decode.lookup import guess
from mk_runtime.forward.batch import Chunk
from mk_runtime.forward.model import Forward
from mk_runtime.forward.sampling import sample


class EagerDecoder:
    """Each `poll` runs one whole step, so nothing is ever in flight between calls."""

    def __init__(self, forward: Forward, max_columns: int = 32, max_positions: int = 1) -> None:
        self.max_columns = max_columns
        self._max_positions = max_positions
        self._forward = forward
        self._pools_in_use = {layer.sliding for layer in forward.spec.layers}
        self._running: dict[int, Row] = {}
        self._masks: dict[int, Mask] = {}
        self._draft_limits: dict[int, int] = {}

    def resume(self, rows: Sequence[Row]) -> None:
        if len(rows) > self.max_columns:
            raise ValueError(f"A batch holds at most {self.max_columns} rows, not {len(rows)}.")
        if self._max_positions > 1 and not all(row.history for row in rows):
            raise ValueError("A decoder that drafts needs each row's history.")
        self._running = {index: _copy(row) for index, row in enumerate(rows) if row.remaining > 0}
        self._masks, self._draft_limits = {}, {}

    def grant(self, row: int, pages: ByPool[Sequence[int]]) -> None:
        if row in self._running:
            for table, granted in zip(self._running[row].pages, pages, strict=True):
                table.extend(granted)

    def allow(self, row: int, mask: Mask) -> None:
        self._masks[row] = None if mask is None else mask.copy()

    def limit_draft(self, row: int, tokens: int) -> None:
        self._draft_limits[row] = max(0, tokens)

    def poll(self, timeout: float) -> Emitted:
        if not self._running or not all(map(self._can_step, self._running)):
            time.sleep(timeout)
            return []
        guesses = {index: self._guess(index) for index in self._running}
        chunks = [
            Chunk([row.token, *guesses[index][:-1]], row.position, row.pages)
            for index, row in self._running.items()
        ]
        parts = self._forward.all_logits(chunks).split([len(chunk.tokens) for chunk in chunks])
        following = dict(zip(self._running, parts, strict=True))
        emitted: Emitted = []
        for ahead in range(max(map(len, parts))):
            for index, drawn in self._draw({i: logits[ahead] for i, logits in following.items()}):
                sampled = replace(drawn, guess=guesses[index][ahead], ahead=ahead)
                emitted.append((index, sampled))
                self._advance(index, sampled)
                has_more = index in self._running and ahead + 1 < len(guesses[index])
                if not has_more or sampled.token != sampled.guess:
                    del following[index]
            if not following:
                break
        return emitted

    def park(self) -> Emitted:
        self._running = {}
        return []

    def close(self) -> None:
        self.park()

    def _can_step(self, index: int) -> bool:
        row = self._running[index]
        if row.masked and index not in self._masks:
            return False
        return all(row.position // PAGE_TOKENS < len(row.pages[p]) for p in self._pools_in_use)

    def _guess(self, index: int) -> list[int]:
        """One for each of the row's positions in this step. All but the last are its draft."""
        row = self._running[index]
        if self._max_positions == 1 or not row.history:
            return [NO_GUESS]
        positions = min(
            1 if row.masked else 1 + self._draft_limits.get(index, 0),
            self._max_positions,
            self.max_columns // len(self._running),
            row.remaining,
            *(len(row.pages[pool]) * PAGE_TOKENS - row.position for pool in self._pools_in_use),
        )
        return guess(row.history, positions) or [NO_GUESS]

    def _draw(self, logits_by_row: dict[int, Tensor]) -> Emitted:
        rows = [self._running[index] for index in logits_by_row]
        logits = torch.stack(list(logits_by_row.values()))
        for its_logits, index, row in zip(logits, logits_by_row, rows, strict=True):
            adjust(its_logits, row.adjustment, self._masks.pop(index, None), row.position + 1)
        drawn = sample(logits, [row.sampling for row in rows], [row.position + 1 for row in rows])
        return list(zip(logits_by_row, drawn, strict=True))

    def _advance(self, index: int, sampled: Sampled) -> None:
        row = self._running[index]
        if row.adjustment:
            row.adjustment.count(sampled.token)
        if row.history:
            row.history.append(sampled.token)
        if row.remaining == 1 or sampled.token in row.stop_tokens or math.isnan(sampled.logprob):
            del self._running[index]
        else:
            self._running[index] = replace(
                row, token=sampled.token, position=row.position + 1, remaining=row.remaining - 1
            )


def _copy(row: Row) -> Row:
    pages = ByPool(list(row.pages.full), list(row.pages.sliding))
    adjustment = row.adjustment and replace(row.adjustment, counts=row.adjustment.counts.copy())
    return replace(row, pages=pages, adjustment=adjustment, history=copy(row.history))
