"""Runs through a schedule in an order that its counters allow."""

import random
from collections import defaultdict
from collections.abc import Iterator

from mk_runtime.megakernel.tasks import NO_COUNTER, Schedule, Task, Wait


class ScheduleError(Exception):
    """A schedule could hang or compute something else than the forward pass."""


def legal_order(schedule: Schedule, seed: int = 0) -> Iterator[tuple[int, int, Task]]:
    """Yields each task with its SM and its index there, picking among ready SMs at random."""
    lists, choose = schedule.by_sm(), random.Random(seed)
    done, counts = [0] * schedule.sms, [0] * len(schedule.counters)
    ready = [sm for sm, tasks in enumerate(lists) if tasks]
    blocked: dict[Wait, list[int]] = defaultdict(list)
    while ready:
        sm = ready.pop(choose.randrange(len(ready)))
        task = lists[sm][done[sm]]
        if task.input.counter != NO_COUNTER and counts[task.input.counter] < task.input.arrivals:
            blocked[task.input].append(sm)
            continue
        yield sm, done[sm], task
        done[sm] += 1
        if done[sm] < len(lists[sm]):
            ready.append(sm)
        if task.signal != NO_COUNTER:
            counts[task.signal] += 1
            ready += blocked.pop(Wait(task.signal, counts[task.signal]), [])
    if blocked:
        wait = min(blocked)
        sm = blocked[wait][0]
        raise ScheduleError(
            f"SM {sm}, task {done[sm]} waits forever: {schedule.counters[wait.counter]} "
            f"reaches {counts[wait.counter]} of {wait.arrivals}"
        )
