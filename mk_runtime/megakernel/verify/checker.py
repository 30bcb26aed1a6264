"""Proves that a schedule cannot hang, and that it orders every access to memory.

A clock holds, for each SM, how many of its tasks are known to have finished. An SM's own earlier
tasks do not count until a counter says so, because its stager runs ahead of its consumers.
"""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from mk_runtime.megakernel.geometry import Geometry
from mk_runtime.megakernel.tasks import NO_COUNTER, Schedule, Wait
from mk_runtime.megakernel.verify.footprint import Access, Footprints, buffer_sizes
from mk_runtime.megakernel.verify.order import ScheduleError, legal_order

Clock = NDArray[np.int32]


def check_schedule(schedule: Schedule, geometry: Geometry) -> None:
    """Raises ScheduleError. Each wait is for all signallers, so checking one order covers all."""
    _check_counts(schedule)
    sms, footprints = schedule.sms, Footprints(geometry)
    buffers = {name: _Buffer(size, sms) for name, size in buffer_sizes(geometry).items()}
    # The last row stays zero, and serves NO_COUNTER.
    counters = np.zeros((len(schedule.counters) + 1, sms), np.int32)
    stagers = np.zeros((sms, sms), np.int32)

    for sm, index, task in legal_order(schedule):
        stagers[sm] = np.maximum(stagers[sm], counters[task.input.counter])
        in_program_order = np.where(np.arange(sms) == sm, index, 0).astype(np.int32)

        def clock_for(access: Access, sm: int = sm, own: Clock = in_program_order) -> Clock:
            # The residual lives in its owner's shared memory, and consumers alone touch it.
            return own if access.buffer == "residual" else stagers[sm]

        try:
            for access in footprints.reads(task):
                buffers[access.buffer].read(access, clock_for(access), sm, index)
            for access in footprints.writes(task):
                buffers[access.buffer].write(access, clock_for(access), sm, index)
        except ScheduleError as error:
            where = f"SM {sm}, task {index} ({task.op.name} of layer {task.layer})"
            raise ScheduleError(f"{where} {error}") from None
        if task.signal != NO_COUNTER:
            counters[task.signal] = np.maximum(counters[task.signal], stagers[sm])
            counters[task.signal, sm] = index + 1
    if (buffers["logits"].versions < 0).any():
        raise ScheduleError("some logits are never written")


def _check_counts(schedule: Schedule) -> None:
    signals = Counter(task.signal for _, task in schedule.placed)
    for wait in {task.input for _, task in schedule.placed} - {Wait()}:
        if wait.arrivals != signals[wait.counter]:
            raise ScheduleError(
                f"{schedule.counters[wait.counter]} is awaited at {wait.arrivals}, "
                f"but {signals[wait.counter]} tasks signal it"
            )


class _Buffer:
    """For each cell: its version, its last writer, and each SM's last reader."""

    def __init__(self, cells: int, sms: int) -> None:
        self.versions = np.full(cells, -1)
        self._writer_sm, self._writer_end = np.zeros((2, cells), np.int32)
        self._reader_ends = np.zeros((sms, cells), np.int32)

    def read(self, access: Access, clock: Clock, sm: int, index: int) -> None:
        cells = self._slice(access)
        if (self.versions[cells] != access.version).any() or not self._follows_writer(cells, clock):
            raise ScheduleError(f"may read {access.buffer} when it does not hold the right values")
        self._reader_ends[sm, cells] = index + 1

    def write(self, access: Access, clock: Clock, sm: int, index: int) -> None:
        cells = self._slice(access)
        if (self.versions[cells] >= access.version).any() or not self._follows_writer(cells, clock):
            raise ScheduleError(f"and another task write the same {access.buffer}")
        unfinished = self._reader_ends[:, cells].max(axis=1, initial=0) > clock
        unfinished[sm] = False  # The consumers finish an SM's tasks in order.
        if unfinished.any():
            raise ScheduleError(f"may overwrite {access.buffer} while it is being read")
        self.versions[cells] = access.version
        self._writer_sm[cells], self._writer_end[cells] = sm, index + 1

    def _follows_writer(self, cells: slice, clock: Clock) -> bool:
        return bool((self._writer_end[cells] <= clock[self._writer_sm[cells]]).all())

    def _slice(self, access: Access) -> slice:
        if access.cells.start < 0 or access.cells.stop > len(self.versions):
            raise ScheduleError(f"goes past the end of {access.buffer}")
        return slice(access.cells.start, access.cells.stop)
