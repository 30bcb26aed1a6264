"""A count in a shared file, by which one process shows another that its loop is not stuck."""

import mmap
from pathlib import Path

_BYTES = 8


class Heartbeat:
    def __init__(self, path: Path) -> None:
        with path.open("a+b") as file:
            file.truncate(_BYTES)
            self._count = memoryview(mmap.mmap(file.fileno(), _BYTES)).cast("Q")

    def beat(self) -> None:
        self._count[0] += 1

    def count(self) -> int:
        return self._count[0]
