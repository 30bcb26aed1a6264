"""A cache whose entries differ in size."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Lru(Generic[Value]):
    """Any thread may use it."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._largest = capacity // 8  # So that one entry cannot push out all the others.
        self._entries: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get_each(self, keys: Iterable[Hashable]) -> list[Value | None]:
        found: list[Value | None] = []
        with self._lock:
            for key in keys:
                if entry := self._entries.get(key):
                    self._entries.move_to_end(key)
                found.append(entry[0] if entry else None)
        return found

    def put(self, key: Hashable, value: Value, size: int) -> None:
        if size > self._largest:
            return
        with self._lock:
            _, replaced = self._entries.pop(key, (None, 0))
            self._entries[key] = value, size
            self._room += replaced - size
            while self._room < 0:
                self._room += self._entries.popitem(last=False)[1][1]
