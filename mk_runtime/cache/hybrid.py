"""The prefix cache of a model with recurrent layers.

Cached pages are of use only up to a snapshot: a copy of the state at a page edge. One takes the
memory of thousands of tokens' KV, so a sequence leaves them only where another is likely to go on.
"""

from array import array
from collections import OrderedDict
from collections.abc import Sequence

from mk_runtime.cache.block_tables import BlockTable, History, PagedCache
from mk_runtime.cache.groups import CacheGroup
from mk_runtime.cache.snapshots import Snapshots
from mk_runtime.cache.states import SequenceState, StatePool
from mk_runtime.sizes import PAGE_TOKENS

# A chat's prompt ends by opening the answer, which the next turn's template may spell otherwise.
OPENING_TOKENS = 16
REMEMBERED_ENDINGS = 1024


class HybridCache(PagedCache):
    """Hands out slots as well as pages. The host tier's has no `pool`, since nothing runs there."""

    def __init__(
        self,
        groups: Sequence[CacheGroup],
        capacity: Sequence[int],
        reuse: bool = True,
        pool: StatePool | None = None,
    ) -> None:
        """`capacity` has the number of slots after those of the groups' pages."""
        super().__init__(groups, capacity[:-1], reuse)
        self.snapshots = Snapshots(capacity[-1])
        self._pool = pool
        self._endings: OrderedDict[bytes, tuple[array[int], int]] = OrderedDict()
        """By a finished sequence's whole pages: the rest of its tokens, and its `turn_pages`."""

    def cached(self, history: History, limit: int) -> int:
        known = super().cached(history, limit) // PAGE_TOKENS
        return PAGE_TOKENS * self._last_snapshot(history, known)

    def acquire(self, history: History, limit: int) -> BlockTable:
        known = super().cached(history, limit) // PAGE_TOKENS
        usable = self._last_snapshot(history, known)
        table = super().acquire(history, usable * PAGE_TOKENS)
        table.fork = known
        if snapshot := self.snapshots.get(history.digest(usable)):
            table.snapshot = snapshot
            snapshot.pins += 1
            self.snapshots.evict_last(history.digest(usable))
        return table

    def can_start(self) -> bool:
        return self.snapshots.available() > 0

    def start(self, table: BlockTable, position: int) -> None:
        history = table.history
        table.state = state = SequenceState(self.snapshots.allocate(), position)
        if table.snapshot:
            self._load(table.snapshot.slot, state)
            self._unpin_snapshot(table)
        if not self.reuse:
            return
        if history.turn_pages is None:
            history.turn_pages = self._turn_pages(history, position // PAGE_TOKENS)
        ends = _before_opening(history), history.prompt_length // PAGE_TOKENS
        # The last is for a request that was preempted in its answer.
        for pages in *ends, history.system_pages, table.fork, len(history.tokens) // PAGE_TOKENS:
            is_ahead = pages * PAGE_TOKENS > position and pages * PAGE_TOKENS not in state.saves
            if is_ahead and (slot := self._spare_slot()):
                state.saves[pages * PAGE_TOKENS] = slot

    def chunk_end(self, start: int, end: int) -> int:
        """At a page edge, a prefill that is aborted or preempted leaves its state as a snapshot."""
        edge = end // PAGE_TOKENS * PAGE_TOKENS
        return edge if edge > start else end

    def advance(self, table: BlockTable, filled: int) -> None:
        table.filled = filled
        history, saves = table.history, _state(table).saves
        for position in sorted(each for each in saves if each <= filled):
            pages = position // PAGE_TOKENS
            is_branch = pages in (history.system_pages, table.fork)
            self.snapshots.insert(history.digest(pages), saves.pop(position), is_branch)
            self._insert(table, pages)
            self.on_cached(history, pages)

    def insert_prompt(self, table: BlockTable) -> None:
        super().insert_prompt(table)
        if self.reuse:
            _state(table).edge_slot = self._spare_slot()

    def demote_passed(self, table: BlockTable) -> None:
        """Make the snapshots that a conversation has left behind the first to be evicted."""
        history = table.history
        for pages in reversed(range(1, min(table.shared, _before_opening(history)))):
            if snapshot := self.snapshots.get(key := history.digest(pages)):
                if snapshot.is_branch or pages in (history.system_pages, history.turn_pages):
                    self.snapshots.evict_last(key)
                else:
                    self.snapshots.evict_first(key)

    def release(self, table: BlockTable) -> None:
        if self.reuse:
            self._keep_last_edge(table)
            self._remember_ending(table)
        self._free_slots(table)
        super().release(table)

    def discard(self, table: BlockTable) -> None:
        self._free_slots(table)
        super().discard(table)

    def acquire_for_copy(self, history: History, pages: int, window_start: int) -> BlockTable:
        """A copy brings its own snapshot, so every cached page can be used."""
        table = super().acquire(history, pages * PAGE_TOKENS)
        table.filled = PAGE_TOKENS * self._last_snapshot(history, table.shared)
        return table

    def lacks(self, table: BlockTable, pages: int) -> bool:
        return table.filled < pages * PAGE_TOKENS

    def has_room(self, table: BlockTable, pages: int) -> bool:
        """One slot is for the snapshot, and one for the request that goes on from it."""
        return super().has_room(table, pages) and self.snapshots.available() >= 2

    def take_pages_for_copy(self, table: BlockTable, pages: int, window_start: int) -> None:
        super().take_pages_for_copy(table, pages, window_start)
        table.incoming = self.snapshots.allocate()

    def insert_copy(self, table: BlockTable, source: BlockTable) -> None:
        super().insert_copy(table, source)
        if table.state:
            self._load(table.incoming, table.state)
        is_branch = source.snapshot is not None and source.snapshot.is_branch
        self.snapshots.insert(table.history.digest(source.shared), table.incoming, is_branch)
        table.incoming = 0

    def flush(self) -> None:
        super().flush()
        self.snapshots.clear()
        self._endings.clear()

    def resize(self, capacity: Sequence[int]) -> None:
        super().resize(capacity[: len(self.groups)])
        for slots in capacity[len(self.groups) :]:
            self.snapshots.resize(slots)

    def check_integrity(self, tables: Sequence[BlockTable]) -> None:
        super().check_integrity(tables)
        slots = self.snapshots.all_slots() + [slot for each in tables for slot in _own_slots(each)]
        if sorted(slots) != list(range(1, self.snapshots.capacity + 1)):
            raise RuntimeError("A slot for a state is lost or has two owners.")

    def _last_snapshot(self, history: History, known: int) -> int:
        """In pages, of which there are at most `known`."""
        found = (n for n in range(known, 0, -1) if self.snapshots.get(history.digest(n)))
        return next(found, 0)

    def _spare_slot(self) -> int:
        """For a snapshot, which never takes the last slot. 0 if there is none."""
        return self.snapshots.allocate() if self.snapshots.available() > 1 else 0

    def _load(self, slot: int, state: SequenceState) -> None:
        assert self._pool
        self._pool.copy(slot, state.slot)
        self._pool.synchronize()

    def _turn_pages(self, history: History, cached_pages: int) -> int:
        """A prompt that repeats a whole answer, thinking included, goes on with the same turn."""
        if ending := self._endings.get(history.digest(cached_pages)):
            (rest, turn_pages), start = ending, cached_pages * PAGE_TOKENS
            if history.tokens[start : start + len(rest)] == rest:
                return turn_pages
        return _before_opening(history)

    def _remember_ending(self, table: BlockTable) -> None:
        history, pages = table.history, table.filled // PAGE_TOKENS
        rest = history.tokens[pages * PAGE_TOKENS : table.filled]
        self._endings[history.digest(pages)] = rest, history.turn_pages or 0
        self._endings.move_to_end(history.digest(pages))
        if len(self._endings) > REMEMBERED_ENDINGS:
            self._endings.popitem(last=False)

    def _keep_last_edge(self, table: BlockTable) -> None:
        """The decoder may have gone on past a stop, and then its states are of no use."""
        assert self._pool
        history, state = table.history, _state(table)
        # The next turn may leave out the reasoning, so the prompt's end counts as used too.
        for pages in _before_opening(history), history.prompt_length // PAGE_TOKENS:
            self.snapshots.evict_last(history.digest(pages))
        state.settle()
        if state.position < table.filled:
            self._pool.commit(state, table.filled)
        self._pool.synchronize()
        if state.position % PAGE_TOKENS == 0 and 0 < state.position <= table.filled:
            self.snapshots.insert(history.digest(state.position // PAGE_TOKENS), state.slot)
            state.slot = 0
        elif 0 < state.edge <= table.filled:
            self.snapshots.insert(history.digest(state.edge // PAGE_TOKENS), state.edge_slot)
            state.edge_slot = 0

    def _free_slots(self, table: BlockTable) -> None:
        self._unpin_snapshot(table)
        self.snapshots.free(*_own_slots(table))
        table.state, table.incoming = None, 0

    def _unpin_snapshot(self, table: BlockTable) -> None:
        if table.snapshot:
            table.snapshot.pins -= 1
            table.snapshot = None


def _state(table: BlockTable) -> SequenceState:
    assert table.state
    return table.state


def _own_slots(table: BlockTable) -> list[int]:
    state = table.state or SequenceState()
    return [*filter(None, (table.incoming, state.slot, state.edge_slot, *state.saves.values()))]


def _before_opening(history: History) -> int:
    """The whole pages of a prompt that even a next turn without the reasoning begins with."""
    return max(0, history.prompt_length - OPENING_TOKENS) // PAGE_TOKENS
