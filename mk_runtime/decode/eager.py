"""Decodes through the layer-by-layer forward pass, on the caller's thread."""

import math
import time
from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import torch
from torch import Tensor

from mk_runtime.cache.pools import PageTables
from mk_runtime.decode.interface import Emitted, Row
from mk_runtime.forward.batch import Chunk
from mk_runtime.forward.model import Forward
from mk_runtime.sampling.logits_processors import process_logits
from mk_runtime.sampling.params import NO_DRAFT, Mask, Sampled
from mk_runtime.sampling.sampler import sample
from mk_runtime.sizes import MAX_COLUMNS, PAGE_TOKENS
from mk_runtime.speculative.drafter import Drafter
from mk_runtime.speculative.prompt_lookup import propose


class EagerDecoder:
    """Each `poll` runs one whole step, so nothing is ever in flight between calls."""

    def __init__(
        self,
        forward: Forward,
        max_columns: int = MAX_COLUMNS,
        max_positions: int = 1,
        drafter: Drafter = propose,
    ) -> None:
        self.max_columns = max_columns
        self._max_positions = max_positions
        self._forward = forward
        self._drafter = drafter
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

    def grant(self, row: int, pages: PageTables) -> None:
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
        draft_tokens = {index: self._draft(index) for index in self._running}
        chunks = [
            Chunk([row.token, *draft_tokens[index][:-1]], row.position, row.pages)
            for index, row in self._running.items()
        ]
        parts = self._forward.all_logits(chunks).split([len(chunk.tokens) for chunk in chunks])
        following = dict(zip(self._running, parts, strict=True))
        emitted: Emitted = []
        for draft_index in range(max(map(len, parts))):
            for index, drawn in self._draw(
                {i: logits[draft_index] for i, logits in following.items()}
            ):
                sampled = replace(
                    drawn, draft_token=draft_tokens[index][draft_index], draft_index=draft_index
                )
                emitted.append((index, sampled))
                self._advance(index, sampled)
                has_more = index in self._running and draft_index + 1 < len(draft_tokens[index])
                if not has_more or sampled.token != sampled.draft_token:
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
        return _room(row) > 0

    def _draft(self, index: int) -> list[int]:
        """One for each of the row's positions in this step. All but the last are its draft."""
        row = self._running[index]
        if self._max_positions == 1 or not row.history:
            return [NO_DRAFT]
        positions = min(
            1 if row.masked else 1 + self._draft_limits.get(index, 0),
            self._max_positions,
            self.max_columns // len(self._running),
            row.remaining,
            _room(row),
        )
        return self._drafter(row.history, positions) or [NO_DRAFT]

    def _draw(self, logits_by_row: dict[int, Tensor]) -> Emitted:
        rows = [self._running[index] for index in logits_by_row]
        logits = torch.stack(list(logits_by_row.values()))
        for its_logits, index, row in zip(logits, logits_by_row, rows, strict=True):
            process_logits(
                its_logits, row.penalties, self._masks.pop(index, None), row.position + 1
            )
        drawn = sample(logits, [row.sampling for row in rows], [row.position + 1 for row in rows])
        return list(zip(logits_by_row, drawn, strict=True))

    def _advance(self, index: int, sampled: Sampled) -> None:
        row = self._running[index]
        if row.penalties:
            row.penalties.count(sampled.token)
        if row.history:
            row.history.append(sampled.token)
        if row.remaining == 1 or sampled.token in row.stop_tokens or math.isnan(sampled.logprob):
            del self._running[index]
        else:
            self._running[index] = replace(
                row, token=sampled.token, position=row.position + 1, remaining=row.remaining - 1
            )


def _room(row: Row) -> int:
    return min(map(len, row.pages)) * PAGE_TOKENS - row.position


def _copy(row: Row) -> Row:
    pages = [list(table) for table in row.pages]
    penalties = row.penalties and replace(row.penalties, counts=row.penalties.counts.copy())
    return replace(row, pages=pages, penalties=penalties, history=copy(row.history))
