"""Task descriptors. The kernel's C++ structs are generated from these classes."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

NO_COUNTER = -1


class Op(IntEnum):
    """What a task does. From QKV on, each is a matrix product."""

    TOP_K = -2
    DELTA_NET = -1
    END = 0
    IDLE = 1
    """Made on the device, for a task whose share of this step's work is empty."""
    EMBED = 2
    PREFETCH = 3
    ATTENTION = 4
    COMBINE = 5
    QKV = 6
    ATTENTION_OUT = 7
    GATE_UP = 8
    DOWN = 9
    HEAD = 10
    JOIN = 11
    """A draft model has this in place of EMBED."""
    SHARED_GATE_UP = 12
    SHARED_DOWN = 13


PRODUCTS = [op for op in Op if op >= Op.QKV]


class Wait(NamedTuple):
    counter: int = NO_COUNTER
    arrivals: int = 0


class Task(NamedTuple):
    """A part of one operation.

    Most take `tiles` tiles of output rows from `first`; for COMBINE a tile is a slice of a head.
    Both kinds of GATE_UP, ATTENTION and DELTA_NET take part `first` of `parts`, cut at run time;
    for ATTENTION, `first` is `kv_head * parts + part`. COMBINE repeats ATTENTION's `parts`.
    PREFETCH has in `parts` the operation whose rows it names.
    """

    op: Op
    layer: int = 0
    first: int = 0
    tiles: int = 0
    parts: int = 0
    input: Wait = Wait()
    signal: int = NO_COUNTER

    @property
    def tile_range(self) -> range:
        return range(self.first, self.first + self.tiles)


@dataclass(frozen=True)
class Schedule:
    columns: int
    """The largest batch that it serves."""
    sms: int
    placed: tuple[tuple[int, Task], ...]
    """Each task with its SM. An SM runs its tasks in this order."""
    counters: tuple[str, ...]
    """Names, in the order of the forward pass."""

    def by_sm(self) -> list[list[Task]]:
        lists: list[list[Task]] = [[] for _ in range(self.sms)]
        for sm, task in self.placed:
            lists[sm].append(task)
        return lists
