"""Turns the stamps of a kernel built with `timeline=True` into a Perfetto trace and a table."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mk_runtime.megakernel.kernel import Megakernel
from mk_runtime.megakernel.layout import Event
from mk_runtime.megakernel.tasks import NO_COUNTER, Op, Schedule

_TRACKS = {
    "load": (Event.LOADING, Event.LOADED),
    "wait": (Event.WAITING, Event.READY),
    "compute": (Event.COMPUTING, Event.COMPUTED),
    "signal": (Event.COMPUTED, Event.SIGNALLED),
}
_COLUMNS = ("streaming", "ring full", "no job", "no input")


@dataclass(frozen=True)
class Timeline:
    schedule: Schedule
    stamps: NDArray[np.float64]
    """`[SM, task, event]`, in microseconds from the first stamp."""

    @staticmethod
    def record(kernel: Megakernel, rows: int, positions: int = 1) -> "Timeline":
        """Runs one step on the batch now in `kernel.state`."""
        launcher = kernel.launcher(rows * positions)
        launcher.launch(rows, positions)
        kernel.synchronize()
        stamps = launcher.stamps.cpu().numpy()
        cycles, readings = stamps[:, :-1], stamps[:, -1, :4]
        start_ns, start_cycle, end_ns, end_cycle = readings.T[..., None, None]
        cycles[..., : Event.RING_FULL] -= start_cycle
        cycles[..., Event.RING_FULL] = np.diff(cycles[..., Event.RING_FULL], prepend=0)
        nanoseconds = cycles * ((end_ns - start_ns) / (end_cycle - start_cycle))
        nanoseconds[..., : Event.RING_FULL] += start_ns - start_ns.min()
        return Timeline(launcher.schedule, nanoseconds / 1e3)

    def write_trace(self, path: Path) -> None:
        """Chrome's JSON format: a process for each SM, and a thread for each role."""
        events: list[dict[str, object]] = []
        for sm, tasks in enumerate(self.schedule.by_sm()):
            events.append({"ph": "M", "name": "process_name", "pid": sm, "args": {"name": "SM"}})
            for number, (track, (begin, end)) in enumerate(_TRACKS.items()):
                place = {"pid": sm, "tid": self.schedule.sms + len(_TRACKS) * sm + number}
                events.append({"ph": "M", "name": "thread_name", "args": {"name": track}, **place})
                free_from = 0.0  # Slices of one track must not overlap.
                for task, stamps in zip(tasks, self.stamps[sm], strict=False):
                    if track == "signal" and task.signal == NO_COUNTER:
                        continue
                    start = max(stamps[begin], free_from)
                    free_from = max(stamps[end], start)
                    span = {"ts": round(start, 3), "dur": round(free_from - start, 3)}
                    name = f"{task.op.name} {task.layer}"
                    events.append({"ph": "X", "name": name, **place, **span})
        path.write_text(json.dumps({"traceEvents": events}, separators=(",", ":")))

    def table(self) -> str:
        """Microseconds a step, as a mean over SMs.

        The first three columns add up to the producer's time. The last is how long the consumers
        stood idle for a task's input, which costs nothing until the ring is full.
        """
        totals: dict[Op, NDArray[np.float64]] = defaultdict(lambda: np.zeros(len(_COLUMNS)))
        for tasks, rows in zip(self.schedule.by_sm(), self.stamps, strict=True):
            loaded = computed = 0.0
            for task, at in zip(tasks, rows, strict=False):
                totals[task.op] += (
                    at[Event.LOADED] - at[Event.LOADING] - at[Event.RING_FULL],
                    at[Event.RING_FULL],
                    at[Event.LOADING] - loaded,
                    at[Event.COMPUTING] - computed,
                )
                loaded, computed = at[Event.LOADED], at[Event.COMPUTED]
        named = {op.name.lower(): row for op, row in totals.items()}
        named["all"] = np.sum(list(totals.values()), axis=0)
        lines = [" " * 14 + "".join(f"{name:>11}" for name in _COLUMNS)]
        for name, row in named.items():
            lines.append(f"{name:<14}" + "".join(f"{x:11.1f}" for x in row / self.schedule.sms))
        return "\n".join([*lines, f"step {self.stamps[..., Event.COMPUTED].max():.1f} us"])
