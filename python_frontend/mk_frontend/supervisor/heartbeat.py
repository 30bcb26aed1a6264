"""A count in a shared file, by which one process shows another that its loop is not stuck."""

import mmap
from pathlib import Path

from mk_frontend.supervisor.run_folder import reserve

_BYTES = 8


class Heartbeat:
    def __init__(self, path: Path) -> None:
        reserve(path, _BYTES)
        with path.open("r+b") as file:
            self._count = memoryview(mmap.mmap(file.fileno(), _BYTES)).cast("Q")

    def beat(self) -> None:
        self._count[0] += 1

    def count(self) -> int:
        return self._count[0]
