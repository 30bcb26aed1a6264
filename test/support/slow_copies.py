"""Host pools whose copies stay in flight for a while, on the test's own thread and clock."""

import math

from mk_runtime.cache.host_pools import Copy, HostPools


class SlowHostPools(HostPools):
    """A target holds NaN until its half of the copy ends, and the source is read only then. So
    using a page too early, or giving one away too early, changes an answer."""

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
        now, seconds = self.clock(), self.seconds()
        early = Delayed(lambda: self._queue(pairs, to_host, False), self.clock, now + seconds / 2)

        def rest():
            early.result()
            self._queue(pairs, to_host, late=True)

        return Copy(early, Delayed(rest, self.clock, now + seconds))


class Delayed:
    """Stands for a future or an event. Its work is done when it is due, or is waited for."""

    def __init__(self, work, clock, due):
        self._work, self._clock, self._due = work, clock, due

    def done(self):
        if self._clock() >= self._due:
            self.result()
        return self._work is None

    def wait(self, timeout):
        if timeout != 0:
            self.result()
        return self.done()

    def result(self, timeout=None):
        if self._work:
            self._work()
        self._work = None

    exception = result
