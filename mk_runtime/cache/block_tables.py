"""Which pages each sequence holds, and when they pass to the prefix cache."""

import hashlib
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mk_runtime.cache.groups import FULL, SLIDING, CacheGroup
from mk_runtime.cache.pools import PageTables
from mk_runtime.cache.radix import PageTree, Pin, Prefix
from mk_runtime.cache.snapshots import Snapshot
from mk_runtime.cache.states import SequenceState
from mk_runtime.sizes import PAGE_TOKENS, pages_for


class History:
    """A sequence's tokens, which only ever grow."""

    def __init__(self, prompt: "array[int]", namespace: str | None, system_tokens: int = 0) -> None:
        self.tokens = prompt
        self.prompt_length = len(prompt)
        self.system_pages = system_tokens // PAGE_TOKENS
        """Leading pages that other conversations are likely to begin with too."""
        self.turn_pages: int | None = None
        """Those before the first answer to the user's last message. A template that drops old
        thinking diverges there when the user next writes. Only a `HybridCache` sets this."""
        self._namespace = namespace
        self._digests: list[bytes] = []
        self._pages: list[bytes] = []

    def prefix(self, pages: int) -> Prefix:
        if new := self.tokens[len(self._pages) * PAGE_TOKENS : pages * PAGE_TOKENS]:
            self._pages += np.frombuffer(new, f"V{PAGE_TOKENS * new.itemsize}").tolist()
        return Prefix(self._pages[:pages], self._namespace)

    def digest(self, pages: int) -> bytes:
        """Stands for the namespace and that many pages."""
        digests = self._digests
        if not digests:
            digests.append(hashlib.sha256(ascii(self._namespace).encode()).digest())
        if pages >= len(digests):
            for page in self.prefix(pages).pages[len(digests) - 1 :]:
                digests.append(hashlib.sha256(digests[-1] + page).digest())
        return digests[pages]


@dataclass(eq=False)
class BlockTable:
    """A sequence's pages: first those that it shares with the prefix cache, then its own."""

    history: History
    pin: Pin
    pages: PageTables
    filled: int
    """How many positions have their KV in place."""
    fork: int
    """How many pages it has in common with a cached sequence, whether or not they were usable."""
    released: int = 0
    """How many leading entries of the sliding table are 0."""
    state: SequenceState | None = None
    """Of the recurrent layers, from `start` on. Only a `HybridCache` sets this and what follows."""
    snapshot: Snapshot | None = None
    """The state at the end of the shared pages, which is pinned until `start`."""
    incoming: int = 0
    """The slot into which a snapshot is being copied."""

    @property
    def shared(self) -> int:
        return len(self.pin.pages[FULL])

    def own(self, group: int) -> list[int]:
        return [page for page in self.pages[group][self.shared :] if page]


class PagedCache:
    """Hands pages to sequences. `capacity` is each group's number of usable pages."""

    def __init__(
        self, groups: Sequence[CacheGroup], capacity: Sequence[int], reuse: bool = True
    ) -> None:
        self.groups = groups
        self.capacity = list(capacity)
        self.reuse = reuse
        self.window = groups[-1].window_pages
        self.on_cached: Callable[[History, int], None] = lambda history, pages: None
        """Hears of each prefix from which a later request is likely to go on."""
        self._tree = PageTree(capacity, self.window)
        self._largest = tuple(capacity)

    @property
    def longest_sequence(self) -> int:
        """In tokens, for a sequence that has the pools to itself."""
        slides = self.capacity[-1] >= self.groups[-1].least_pages
        return PAGE_TOKENS * (self.capacity[FULL] if slides else min(self.capacity))

    def available(self) -> list[int]:
        return [self._tree.available(group) for group in range(len(self.groups))]

    def unused(self) -> list[int]:
        return [self._tree.unused(group) for group in range(len(self.groups))]

    def demand(self, table: BlockTable, length: int, group: int) -> int:
        """The pages that a sequence still needs, if it grows to `length` in small steps."""
        missing = pages_for(length) - len(table.pages[group])
        if self.groups[group].window_pages:
            missing = min(missing, self.groups[group].least_pages - len(table.own(group)))
        return max(0, missing)

    def cached(self, history: History, limit: int) -> int:
        """How many of the first `limit` tokens need no prefill."""
        return PAGE_TOKENS * self._tree.match(history.prefix(limit // PAGE_TOKENS)).usable

    def acquire(self, history: History, limit: int) -> BlockTable:
        """Start on the longest cached prefix of at most `limit` tokens."""
        match = self._tree.match(history.prefix(limit // PAGE_TOKENS))
        pin, filled = self._tree.pin(match.node), match.usable * PAGE_TOKENS
        table = BlockTable(history, pin, [[] for _ in self.groups], filled, fork=match.known)
        self._adopt(table, pin)
        return table

    def can_start(self) -> bool:
        """Whether there is room for what `start` takes."""
        return True

    def start(self, table: BlockTable, position: int) -> None:
        """Take what a sequence needs beside its pages, in order to run from `position` on."""

    def chunk_end(self, start: int, end: int) -> int:
        """Where a chunk had best stop, if it is not a prompt's last and may reach `end`."""
        return end

    def acquire_for_copy(self, history: History, pages: int, window_start: int) -> BlockTable:
        """Start on what this cache has of a prefix whose other pages will be copied in.

        A copy brings its own window, so even pages whose window is gone can be used.
        """
        match = self._tree.match(history.prefix(pages))
        if match.usable >= window_start:
            return self.acquire(history, pages * PAGE_TOKENS)
        shared = min(match.known, window_start)
        pin = self._tree.pin_without_window(history.prefix(shared))
        tables = [list(each) for each in pin.pages]
        return BlockTable(history, pin, tables, shared * PAGE_TOKENS, match.known, released=shared)

    def lacks(self, table: BlockTable, pages: int) -> bool:
        """Whether a copy would add anything to a table from `acquire_for_copy`."""
        return table.shared < pages

    def has_room(self, table: BlockTable, pages: int) -> bool:
        """For a copy that fills a table from `acquire_for_copy`."""
        needed = pages - table.shared, min(pages - table.shared, self.window + 1)
        return all(count >= need for count, need in zip(self.available(), needed, strict=False))

    def take_pages_for_copy(self, table: BlockTable, pages: int, window_start: int) -> None:
        if window_start > table.shared:
            table.pages[SLIDING].extend([0] * (window_start - table.shared))
            table.released = window_start
        self.extend(table, pages * PAGE_TOKENS)

    def insert_copy(self, table: BlockTable, source: BlockTable) -> None:
        """Cache what has arrived from the other tier."""
        table.filled = source.shared * PAGE_TOKENS
        self.insert(table)

    def reserve(self, table: BlockTable, length: int) -> None:
        """Take the full group's pages for `length` tokens. They must be available."""
        pages = table.pages[FULL]
        pages += self._tree.allocate(FULL, pages_for(length) - len(pages))

    def extend(self, table: BlockTable, length: int) -> int:
        """Take pages for up to `length` tokens. Returns the length that the table now covers."""
        reach = (len(pages) + self._tree.available(i) for i, pages in enumerate(table.pages))
        count = min(pages_for(length), *reach)
        for group, pages in enumerate(table.pages):
            pages += self._tree.allocate(group, count - len(pages))
        return min(length, count * PAGE_TOKENS)

    def trim(self, table: BlockTable, length: int) -> None:
        """Give back the pages that were taken for positions from `length` on."""
        for group, pages in enumerate(table.pages):
            self._tree.free(group, pages[pages_for(length) :])
            del pages[pages_for(length) :]

    def advance(self, table: BlockTable, filled: int) -> None:
        """Note new KV, and release the sliding pages that it leaves behind."""
        table.filled = filled
        for branching in sorted((table.history.system_pages, table.fork)):
            if self.reuse and table.shared < branching <= filled // PAGE_TOKENS:
                self._insert(table, branching)
                self.on_cached(table.history, branching)
        # One page more than the window stays, for a next turn that diverges a few tokens early.
        behind = filled // PAGE_TOKENS - self.window - 1
        if self.window and behind > table.released:
            sliding = table.pages[SLIDING]
            self._tree.free(SLIDING, sliding[max(table.released, table.shared) : behind])
            sliding[table.released : behind] = [0] * (behind - table.released)
            table.released = behind

    def insert_prompt(self, table: BlockTable) -> None:
        """Cache a finished prefill. Its window stays pinned while the answer is decoded."""
        self.insert(table)
        self.on_cached(table.history, table.shared)
        self.demote_passed(table)

    def demote_passed(self, table: BlockTable) -> None:
        self._tree.demote_passed_windows(table.pin, table.history.system_pages)

    def insert(self, table: BlockTable) -> None:
        """Put every whole page into the prefix cache, and move the pin to the last of them.

        Pages that the cache already has replace the sequence's own, so the decoder must be parked.
        """
        self._insert(table, table.filled // PAGE_TOKENS)

    def insert_in_place(self, table: BlockTable) -> None:
        """As `insert`, but only if no page would be replaced. Safe while the row is decoded."""
        pages = table.filled // PAGE_TOKENS
        if not self.reuse or pages == table.shared:
            return
        if self._tree.match(table.history.prefix(table.shared + 1)).known == table.shared:
            self._insert(table, pages)

    def release(self, table: BlockTable) -> None:
        """End a sequence, and keep its whole pages cached."""
        if not self.reuse:
            self.discard(table)
            return
        history, pages = table.history, table.filled // PAGE_TOKENS
        self._tree.insert(history.prefix(pages), table.pages, table.shared, table.released)
        self.trim(table, pages * PAGE_TOKENS)
        self._tree.unpin(table.pin)
        self.on_cached(history, pages)
        # The next turn may leave out the reasoning, so the prompt's end counts as used too.
        self._tree.match(history.prefix(history.prompt_length // PAGE_TOKENS))

    def discard(self, table: BlockTable) -> None:
        """End a sequence, and cache nothing more of it."""
        for group in range(len(self.groups)):
            self._tree.free(group, table.own(group))
        self._tree.unpin(table.pin)

    def flush(self) -> None:
        """Only while no sequence holds pages."""
        self._tree.clear()
        usable, self.capacity = self.capacity, list(self._largest)
        self.resize(usable)

    def resize(self, capacity: Sequence[int]) -> None:
        """Grow, up to the first capacity. Only a new or flushed cache can shrink."""
        for group, (old, new) in enumerate(zip(self.capacity, capacity, strict=True)):
            if new < old:
                self._tree.allocate(group, old)
                old = 0
            self._tree.free(group, list(range(old + 1, new + 1)))
            self.capacity[group] = new

    def check_integrity(self, tables: Sequence[BlockTable]) -> None:
        """Raises unless each page is free, cached or owned by one of `tables`, just once. Slow."""
        for group, pages in enumerate(self._tree.all_pages()):
            pages += (page for table in tables for page in table.own(group))
            if sorted(pages) != list(range(1, self.capacity[group] + 1)):
                raise RuntimeError(f"A {self.groups[group].kind} page is lost or has two owners.")

    def _insert(self, table: BlockTable, pages: int) -> None:
        if not self.reuse or pages <= table.shared:
            return
        prefix, previous = table.history.prefix(pages), table.pin
        node = self._tree.insert(prefix, table.pages, table.shared, table.released)
        self._adopt(table, self._tree.pin(node))
        self._tree.unpin(previous)

    def _adopt(self, table: BlockTable, pin: Pin) -> None:
        table.pin = pin
        for pages, pinned in zip(table.pages, pin.pages, strict=True):
            pages[: len(pinned)] = pinned
        if self.window:
            table.released = max(0, table.shared - self.window)
