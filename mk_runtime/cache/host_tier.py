"""A second prefix cache, in host memory, behind the one on the device.

Prefixes are written through as soon as the device has cached them, so evicting one there costs
nothing. Both directions work alike: a block table on one side pins the pages to be read, and a
block table on the other side owns the pages to be written until the copy has ended.
"""

from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest

from mk_runtime.cache.block_tables import BlockTable, History, PagedCache
from mk_runtime.cache.host_pools import Copy, HostPools
from mk_runtime.sizes import PAGE_TOKENS


@dataclass(frozen=True)
class Source:
    """Pins a cached prefix, so that it can be copied."""

    cache: PagedCache
    tables: list[BlockTable]
    """The last pins the prefix. One before it pins the page before the window, if that is cached,
    so that the copy also serves a next turn that diverges a few tokens early."""

    @staticmethod
    def pin(cache: PagedCache, history: History, limit: int) -> "Source":
        table = cache.acquire(history, limit)
        if not cache.window or table.shared <= cache.window:
            return Source(cache, [table])
        shorter = cache.acquire(history, table.filled - PAGE_TOKENS)
        if shorter.shared == table.shared - 1:
            return Source(cache, [shorter, table])
        cache.discard(shorter)
        return Source(cache, [table])

    @property
    def length(self) -> int:
        """In pages."""
        return self.tables[-1].shared

    @property
    def window_start(self) -> int:
        return self.tables[0].released

    def pages(self, group: int) -> list[int]:
        return list(map(max, zip_longest(*(t.pages[group] for t in self.tables), fillvalue=0)))

    def unpin(self) -> None:
        for table in self.tables:
            self.cache.discard(table)


@dataclass(eq=False)
class Transfer:
    source: Source
    cache: PagedCache
    table: BlockTable
    copy: Copy
    is_wanted: bool
    """Whether a request takes `table` afterwards. Otherwise its pages are only cached."""

    def wait(self, timeout: float | None, early: bool) -> bool:
        """Returns whether it has come far enough to be finished."""
        if early and self.is_wanted:
            return self.copy.halfway.wait(timeout)
        if timeout != 0:
            with suppress(TimeoutError):
                self.copy.whole.exception(timeout)
        return self.copy.whole.done()


class HostTier:
    def __init__(self, device: PagedCache, pools: HostPools) -> None:
        self.cache = type(device)(device.groups, pools.capacity)
        self.cache.resize(pools.usable)
        self._device, self._pools = device, pools
        self._unstored: list[Source] = []
        self._transfers: dict[BlockTable, Transfer] = {}
        self._arriving: list[Copy] = []
        """Of restores that were finished early."""
        device.on_cached = self._store

    @property
    def busy(self) -> bool:
        return bool(self._transfers or self._unstored or self._arriving)

    def is_restoring(self, table: BlockTable) -> bool:
        return table in self._transfers

    def find(self, table: BlockTable, limit: int) -> Source | None:
        """The host's prefix of at most `limit` tokens, if that is longer than the table's."""
        if (
            limit - table.filled < PAGE_TOKENS
            or self.cache.cached(table.history, limit) <= table.filled
        ):
            return None
        return Source.pin(self.cache, table.history, limit)

    def restore(self, source: Source, table: BlockTable) -> None:
        """`table` is from `acquire_for_copy`, and the pages that it lacks must be available."""
        self._start(source, self._device, table, is_wanted=True)

    def abandon(self, table: BlockTable) -> None:
        """Release a table once its pages have arrived."""
        self._transfers[table].is_wanted = False

    def advance(self, timeout: float | None = 0, early: bool = False) -> bool:
        """Start and finish copies, waiting a while for the oldest. Returns whether any pin went.

        With `early`, a restore is finished when it is halfway. The device's next work must then
        be a prefill that calls `wait_for_late_layers` before it reaches them.
        """
        had_arrivals = bool(self._arriving)
        self.wait_for_late_layers()
        self.cache.resize(self._pools.usable)
        unstored = len(self._unstored)
        self._start_stores()
        if self._transfers:
            next(iter(self._transfers.values())).wait(timeout, early)
        ended = [each for each in self._transfers.values() if each.wait(0, early)]
        for transfer in ended:
            self._finish(transfer)
        return had_arrivals or bool(ended) or len(self._unstored) < unstored

    def wait_for_late_layers(self) -> None:
        while self._arriving:
            self._arriving.pop().whole.result()

    def wait(self) -> None:
        while self.busy:
            self.advance(timeout=None)

    def flush(self) -> None:
        self.wait()
        self.cache.flush()

    def tables(self, cache: PagedCache) -> list[BlockTable]:
        """Those that own pages of one side, and belong to no request."""
        transfers = self._transfers.values()
        return [each.table for each in transfers if each.cache is cache and not each.is_wanted]

    def _store(self, history: History, pages: int) -> None:
        self._unstored.append(Source.pin(self._device, history, pages * PAGE_TOKENS))

    def _start_stores(self) -> None:
        """One at a time, so that each finds what the one before it stored, and skips that."""
        while self._unstored and not self.tables(self.cache):
            source = self._unstored.pop(0)
            history = source.tables[0].history
            table = self.cache.acquire_for_copy(history, source.length, source.window_start)
            if self.cache.lacks(table, source.length) and self.cache.has_room(table, source.length):
                self._start(source, self.cache, table, is_wanted=False)
            else:
                self.cache.discard(table)
                source.unpin()

    def _start(self, source: Source, cache: PagedCache, table: BlockTable, is_wanted: bool) -> None:
        cache.take_pages_for_copy(table, source.length, source.window_start)
        to_host, pairs = cache is self.cache, []
        for group, pages in enumerate(table.pages):
            both = zip(source.pages(group)[table.shared :], pages[table.shared :], strict=False)
            pairs.append([pair if to_host else pair[::-1] for pair in both if pair[1]])
        if snapshot := source.tables[-1].snapshot:
            pair = snapshot.slot, table.incoming
            pairs.append([pair if to_host else pair[::-1]])
        copy = self._pools.copy(pairs, to_host)
        self._transfers[table] = Transfer(source, cache, table, copy, is_wanted)

    def _finish(self, transfer: Transfer) -> None:
        if transfer.copy.whole.done():
            transfer.copy.whole.result()
        else:
            self._arriving.append(transfer.copy)
        cache, table = transfer.cache, transfer.table
        del self._transfers[table]
        cache.insert_copy(table, transfer.source.tables[-1])
        transfer.source.unpin()
        if cache is self.cache:
            cache.demote_passed(table)
        if not transfer.is_wanted:
            cache.discard(table)
