"""Host pools whose copies stay in flight for a while, on the test's own thread and clock."""

import math

from mk_runtime.cache.host_pools import HostPools


class SlowHostPools(HostPools):
    """A target holds NaN until its copy ends, and the source is read only then. So using a page
    too early, or giving one away too early, changes an answer."""

    def __init__(self, pools, capacity, clock):
        super().__init__(pools, capacity)
        self.clock = clock
        self.seconds = lambda: 0.02
        self.pages_copied = {"to host": 0, "to device": 0}

    def copy(self, pairs, to_host):
        self.pages_copied["to host" if to_host else "to device"] += len(pairs[0])
        for (pool, *_), ((slab, *_),), of_group in zip(
            self._tensors, self._slabs, pairs, strict=True
        ):
            targets = [host_page - 1 if to_host else page for page, host_page in of_group]
            (slab if to_host else pool)[:, :, targets] = math.nan
        end = self.clock() + self.seconds()
        return SlowCopy(lambda: self._copy(pairs, to_host), lambda: self.clock() >= end)


class SlowCopy:
    def __init__(self, work, is_due):
        self._work, self._is_due = work, is_due

    def done(self):
        if self._is_due():
            self.result()
        return self._work is None

    def result(self, timeout=None):
        if self._work:
            self._work()
        self._work = None

    exception = result
