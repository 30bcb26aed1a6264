"""Which slots of a state pool are free, and which hold the state at the end of some prefix."""

from collections import OrderedDict
from dataclasses import dataclass


@dataclass(eq=False)
class Snapshot:
    slot: int
    is_branch: bool
    """Several conversations are likely to go on from it, so none of them leaves it behind."""
    pins: int = 0


class Snapshots:
    """Owns every slot that is free or cached. Slots are numbered from 1.

    A state depends on nothing but the tokens before it, so its key is a digest of them.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._free = list(range(capacity, 0, -1))
        self._cached: OrderedDict[bytes, Snapshot] = OrderedDict()
        """The first is the first to be evicted."""

    def unused(self) -> int:
        return len(self._free)

    def available(self) -> int:
        """Slots that are free, or cached and not pinned."""
        return len(self._free) + sum(not each.pins for each in self._cached.values())

    def allocate(self) -> int:
        """One must be available. Evicts as needed."""
        if self._free:
            return self._free.pop()
        return self._cached.pop(next(k for k, each in self._cached.items() if not each.pins)).slot

    def free(self, *slots: int) -> None:
        """Take back slots that were never inserted. 0 stands for none."""
        self._free += filter(None, slots)

    def get(self, key: bytes) -> Snapshot | None:
        return self._cached.get(key)

    def insert(self, key: bytes, slot: int, is_branch: bool = False) -> Snapshot:
        """Take over a slot, and free it if it is a duplicate."""
        snapshot = self._cached.setdefault(key, Snapshot(slot, is_branch))
        if snapshot.slot != slot:
            snapshot.is_branch |= is_branch
            self.free(slot)
        self.evict_last(key)
        return snapshot

    def evict_last(self, key: bytes) -> None:
        if key in self._cached:
            self._cached.move_to_end(key)

    def evict_first(self, key: bytes) -> None:
        self._cached.move_to_end(key, last=False)

    def clear(self) -> None:
        """Only while no slot is pinned or handed out."""
        self._cached.clear()
        self._free = list(range(self.capacity, 0, -1))

    def resize(self, capacity: int) -> None:
        """Only an empty pool can shrink."""
        old, self.capacity = self.capacity, capacity
        self.free(*range(old + 1, capacity + 1))
        if capacity < old:
            self.clear()

    def all_slots(self) -> list[int]:
        return [*self._free, *(each.slot for each in self._cached.values())]
