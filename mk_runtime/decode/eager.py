"""Decodes through the layer-by-layer forward pass, on the caller's thread."""

import math
import time
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace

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
from mk_runtime.speculative.draft_model import DraftModel
from mk_runtime.speculative.prompt_lookup import LONG_MATCH, propose
from mk_runtime.speculative.simulation import steer


@dataclass
class _Columns:
    """A row's part of a step."""

    chunk: Chunk
    guesses: list[int]
    """One at the token that each column will draw. All but the last are in `chunk`."""
    by_model: bool
    logits: Tensor
    hidden: Tensor | None
    """For the draft model, if the row uses it."""
    drawn: int = 0
    is_open: bool = True
    """Its next column saw the token that was just drawn."""


class EagerDecoder:
    """Each `poll` runs one step, or as much of it as the masks allow. Nothing runs in between."""

    def __init__(
        self,
        forward: Forward,
        max_columns: int = MAX_COLUMNS,
        max_positions: int = 1,
        draft_model: DraftModel | None = None,
        simulated_length: float | None = None,
    ) -> None:
        self.max_columns = max_columns
        self._max_positions = max_positions
        self._forward = forward
        self._draft_model, self._simulated_length = draft_model, simulated_length
        self._running: dict[int, Row] = {}
        self._masks: dict[int, Mask] = {}
        self._draft_limits: dict[int, int] = {}
        self._step: dict[int, _Columns] = {}

    def resume(self, rows: Sequence[Row]) -> None:
        if len(rows) > self.max_columns:
            raise ValueError(f"A batch holds at most {self.max_columns} rows, not {len(rows)}.")
        if self._max_positions > 1 and not all(row.history for row in rows):
            raise ValueError("A decoder that drafts needs each row's history.")
        if any(row.uses_draft_model and not (self._draft_model and row.position) for row in rows):
            raise ValueError("A row can use a draft model only if there is one, after position 0.")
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
        if not self._step and self._running and all(map(self._can_step, self._running)):
            self._start_step()
        emitted: Emitted = []
        while (rows := self._open_rows()) and all(map(self._has_mask, rows)):
            emitted += self._draw(rows)
        if not rows:
            self._end_step()
        if not emitted:
            time.sleep(timeout)
        return emitted

    def park(self) -> Emitted:
        self._end_step()
        self._running = {}
        return []

    def close(self) -> None:
        self._step, self._running = {}, {}

    def _has_mask(self, index: int) -> bool:
        return not self._running[index].masked or index in self._masks

    def _can_step(self, index: int) -> bool:
        return self._has_mask(index) and _room(self._running[index]) > 0

    def _open_rows(self) -> list[int]:
        return [index for index, columns in self._step.items() if columns.is_open]

    def _start_step(self) -> None:
        rows = self._running
        looked_up = {index: self._look_up(index) for index in rows}
        modelled = self._ask_model(
            [i for i in rows if rows[i].uses_draft_model and not looked_up[i]]
        )
        guesses = [modelled.get(index) or looked_up[index] or [NO_DRAFT] for index in rows]
        chunks = [
            Chunk([row.token, *own[:-1]], row.position, row.pages, state=row.state, tentative=True)
            for row, own in zip(rows.values(), guesses, strict=True)
        ]
        sizes = [len(chunk.tokens) for chunk in chunks]
        if self._draft_model:
            hidden = self._forward.hidden(chunks)
            logits, states = self._forward.logits(hidden), hidden.split(sizes)
        else:
            logits, states = self._forward.all_logits(chunks), ()
        for i, (index, part) in enumerate(zip(rows, logits.split(sizes), strict=True)):
            own_states = states[i] if rows[index].uses_draft_model else None
            self._step[index] = _Columns(chunks[i], guesses[i], index in modelled, part, own_states)

    def _end_step(self) -> None:
        step, self._step = self._step, {}
        chunks, hidden = [], []
        for columns in step.values():
            if columns.hidden is not None:
                chunks.append(replace(columns.chunk, tokens=columns.chunk.tokens[: columns.drawn]))
                hidden.append(columns.hidden[: columns.drawn])
        if self._draft_model and chunks:
            self._draft_model.follow(chunks, hidden)

    def _positions(self, index: int) -> int:
        row = self._running[index]
        return min(
            1 + self._draft_limits.get(index, 0),
            self._max_positions,
            self.max_columns // len(self._running),
            row.remaining,
            _room(row),
        )

    def _look_up(self, index: int) -> list[int]:
        row = self._running[index]
        if self._max_positions == 1 or not row.history or self._simulated_length:
            return []
        if row.uses_draft_model:
            return propose(row.history, self._positions(index), shortest=LONG_MATCH)
        return propose(row.history, self._positions(index))

    def _ask_model(self, indices: list[int]) -> dict[int, list[int]]:
        """A guess for a draft's last column would take one more pass, so there is none."""
        if not self._draft_model or not indices:
            return {}
        rows, positions = [self._running[i] for i in indices], [*map(self._positions, indices)]
        guesses = self._draft_model.guess(
            [Chunk([row.token], row.position, row.pages) for row in rows],
            [replace(row.sampling, top_logprobs=0, scored_tokens=()) for row in rows],
            [max(1, count - 1) for count in positions],
        )
        padded = zip(indices, guesses, positions, strict=True)
        return {index: [*own, NO_DRAFT][:count] for index, own, count in padded}

    def _draw(self, indices: list[int]) -> Emitted:
        """One round: the next token of each of these rows."""
        rows, parts = [self._running[i] for i in indices], [self._step[i] for i in indices]
        logits = torch.stack([columns.logits[columns.drawn] for columns in parts])
        for own, index, row, columns in zip(logits, indices, rows, parts, strict=True):
            if self._simulated_length and (guess := columns.guesses[columns.drawn]) != NO_DRAFT:
                steer(own, guess, row.position + 1, self._simulated_length)
            process_logits(own, row.penalties, self._masks.pop(index, None), row.position + 1)
        drawn = sample(logits, [row.sampling for row in rows], [row.position + 1 for row in rows])
        return [(i, self._advance(i, each)) for i, each in zip(indices, drawn, strict=True)]

    def _advance(self, index: int, drawn: Sampled) -> Sampled:
        row, columns = self._running[index], self._step[index]
        guess, draft_index = columns.guesses[columns.drawn], columns.drawn
        if row.penalties:
            row.penalties.count(drawn.token)
        if row.history:
            row.history.append(drawn.token)
        ends = row.remaining == 1 or drawn.token in row.stop_tokens or math.isnan(drawn.logprob)
        if ends:
            del self._running[index]
        else:
            self._running[index] = replace(
                row, token=drawn.token, position=row.position + 1, remaining=row.remaining - 1
            )
        columns.drawn += 1
        columns.is_open = not ends and drawn.token == guess and columns.drawn < len(columns.guesses)
        by_model = columns.by_model and guess != NO_DRAFT
        return replace(drawn, draft_token=guess, draft_index=draft_index, by_model=by_model)


def _room(row: Row) -> int:
    return min(map(len, row.pages)) * PAGE_TOKENS - row.position


def _copy(row: Row) -> Row:
    pages = [list(table) for table in row.pages]
    penalties = row.penalties and replace(row.penalties, counts=row.penalties.counts.copy())
    return replace(row, pages=pages, penalties=penalties, history=copy(row.history))
