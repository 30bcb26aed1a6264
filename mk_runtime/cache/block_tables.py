"""Which pages each sequence holds, and when they pass to the prefix cache."""

from array import array
from dataclasses import dataclass

from mk_runtime.cache.pools import PAGE_TOKENS, ByPool, PageTables
from mk_runtime.cache.radix import PageTree, Pin, Prefix
from mk_runtime.cache.sizing import least_sliding_pages, pages_for, window_pages


class History:
    """A sequence's tokens, which only ever grow."""

    def __init__(self, prompt: "array[int]", namespace: str | None, system_tokens: int = 0) -> None:
        self.tokens = prompt
        self.prompt_length = len(prompt)
        self.system_pages = system_tokens // PAGE_TOKENS
        """Leading pages that other conversations are likely to begin with too."""
        self._namespace = namespace
        self._pages: list[bytes] = []

    def prefix(self, pages: int) -> Prefix:
        for start in range(len(self._pages) * PAGE_TOKENS, pages * PAGE_TOKENS, PAGE_TOKENS):
            self._pages.append(self.tokens[start : start + PAGE_TOKENS].tobytes())
        return Prefix(self._pages[:pages], self._namespace)


@dataclass(eq=False)
class BlockTable:
    """A sequence's pages: first those that the cache owns and `pin` holds, then its own."""

    history: History
    pin: Pin
    tables: PageTables
    filled: int
    """Positions whose KV is in place."""
    fork: int
    """Where, in pages, the sequence leaves a cached one whose window there is gone."""
    released: int = 0
    """Leading entries of the sliding table that are 0."""

    @property
    def shared(self) -> int:
        return len(self.pin.tables.full)

    def own(self, sliding: bool) -> list[int]:
        return self.tables[sliding][max(self.shared, self.released if sliding else 0) :]


class PagedCache:
    """Lends pages to sequences. `capacity` leaves out the reserved page, `window` is in tokens."""

    def __init__(self, capacity: ByPool[int], window: int | None, reuse: bool = True) -> None:
        self.capacity = capacity
        self._window = window
        self._tree = PageTree(capacity, window_pages(window))
        self.reuse = reuse

    @property
    def longest_sequence(self) -> int:
        """In tokens, for a sequence that has the pools to itself."""
        slides = self.capacity.sliding >= least_sliding_pages(self._window)
        return PAGE_TOKENS * (self.capacity.full if slides else min(self.capacity))

    def available(self) -> ByPool[int]:
        return ByPool(self._tree.available(False), self._tree.available(True))

    def unused(self) -> ByPool[int]:
        return ByPool(self._tree.unused(False), self._tree.unused(True))

    def demand(self, block_table: BlockTable, length: int) -> ByPool[int]:
        """The pages that a lease has yet to get, if it is to reach `length` in small steps."""
        full, sliding = (max(0, pages_for(length) - len(table)) for table in block_table.tables)
        room = least_sliding_pages(self._window) - len(block_table.own(True))
        return ByPool(full, max(0, min(sliding, room)))

    def cached(self, history: History, limit: int) -> int:
        """How many of the first `limit` tokens need no prefill."""
        return PAGE_TOKENS * self._tree.match(history.prefix(limit // PAGE_TOKENS)).usable

    def acquire(self, history: History, limit: int) -> BlockTable:
        """Start on the longest cached prefix of at most `limit` tokens."""
        match = self._tree.match(history.prefix(limit // PAGE_TOKENS))
        pin = self._tree.pin(match.node)
        block_table = BlockTable(
            history, pin, ByPool([], []), match.usable * PAGE_TOKENS, fork=match.known
        )
        self._adopt(block_table, pin)
        return block_table

    def reserve(self, block_table: BlockTable, length: int) -> None:
        """Take the full pages for `length` tokens. They must be available."""
        full = block_table.tables.full
        full += self._tree.allocate(False, pages_for(length) - len(full))

    def extend(self, block_table: BlockTable, length: int) -> int:
        """Take pages for up to `length` tokens. Returns the length that the tables now cover."""
        pools = (False, True) if self._window else (False,)
        within_reach = (
            len(block_table.tables[pool]) + self._tree.available(pool) for pool in pools
        )
        pages = min(pages_for(length), *within_reach)
        for pool in pools:
            block_table.tables[pool].extend(
                self._tree.allocate(pool, pages - len(block_table.tables[pool]))
            )
        return min(length, pages * PAGE_TOKENS)

    def trim(self, block_table: BlockTable, length: int) -> None:
        """Give back the pages that were taken for positions from `length` on."""
        for pool in (False, True):
            self._tree.free(pool, block_table.tables[pool][pages_for(length) :])
            del block_table.tables[pool][pages_for(length) :]

    def advance(self, block_table: BlockTable, filled: int) -> None:
        """Note new KV, and release the sliding pages that it leaves behind."""
        block_table.filled = filled
        for branching in sorted((block_table.history.system_pages, block_table.fork)):
            if branching <= filled // PAGE_TOKENS:
                self._insert(block_table, branching)
        if not self._window:
            return
        # One page more than the window stays, for a next turn that diverges a few tokens early.
        behind = filled // PAGE_TOKENS - self._tree.window - 1
        if behind > block_table.released:
            sliding = block_table.tables.sliding
            self._tree.free(True, sliding[max(block_table.released, block_table.shared) : behind])
            sliding[block_table.released : behind] = [0] * (behind - block_table.released)
            block_table.released = behind

    def insert_prompt(self, block_table: BlockTable) -> None:
        """Share a finished prefill. Its window stays pinned while the answer is decoded."""
        self.insert(block_table)
        self._tree.demote_passed_windows(block_table.pin, block_table.history.system_pages)

    def insert(self, block_table: BlockTable) -> None:
        """Share every whole page, and unpin the window that was pinned before.

        Pages that the cache already has replace the lease's own, so nothing may be using those.
        """
        self._insert(block_table, block_table.filled // PAGE_TOKENS)

    def insert_in_place(self, block_table: BlockTable) -> None:
        """As `insert`, but only if no page would be replaced. Safe while the row is decoded."""
        pages = block_table.filled // PAGE_TOKENS
        if not self.reuse or pages == block_table.shared:
            return
        if (
            self._tree.match(block_table.history.prefix(block_table.shared + 1)).known
            == block_table.shared
        ):
            self._insert(block_table, pages)

    def release(self, block_table: BlockTable) -> None:
        """End a lease, and keep its whole pages cached."""
        if not self.reuse:
            self.discard(block_table)
            return
        history, pages = block_table.history, block_table.filled // PAGE_TOKENS
        self._tree.insert(
            history.prefix(pages), block_table.tables, block_table.shared, block_table.released
        )
        self.trim(block_table, pages * PAGE_TOKENS)
        self._tree.unpin(block_table.pin)
        # The next turn may leave out the reasoning, and so go on from the end of the prompt.
        self._tree.match(history.prefix(history.prompt_length // PAGE_TOKENS))

    def discard(self, block_table: BlockTable) -> None:
        """End a lease, and cache nothing more of it."""
        for pool in (False, True):
            self._tree.free(pool, block_table.own(pool))
        self._tree.unpin(block_table.pin)

    def flush(self) -> None:
        """Only while there are no leases."""
        self._tree.clear()

    def all_pages(self, block_tables: list[BlockTable]) -> PageTables:
        """Every page, once for each owner that it has. Slow."""
        pages = self._tree.all_pages()
        for block_table in block_tables:
            pages.full.extend(block_table.own(False))
            pages.sliding.extend(block_table.own(True))
        return pages

    def _insert(self, block_table: BlockTable, pages: int) -> None:
        if not self.reuse or pages <= block_table.shared:
            return
        prefix = block_table.history.prefix(pages)
        node = self._tree.insert(
            prefix, block_table.tables, block_table.shared, block_table.released
        )
        previous = block_table.pin
        self._adopt(block_table, self._tree.pin(node))
        self._tree.unpin(previous)

    def _adopt(self, block_table: BlockTable, pin: Pin) -> None:
        block_table.pin = pin
        for table, pinned in zip(block_table.tables, pin.tables, strict=True):
            table[: len(pinned)] = pinned
        if self._window:
            block_table.released = max(0, block_table.shared - self._tree.window)
