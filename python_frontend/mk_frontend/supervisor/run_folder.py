"""The files of one running server, and the removal of those that a killed one left.

A server holds a lock in its folder, which the kernel releases however the server ends. Unlike a
process id, that also tells the truth across containers that share /dev/shm.
"""

import contextlib
import fcntl
import os
import secrets
import shutil
from pathlib import Path

from mk_frontend.errors import StartupError

SHARED_MEMORY = Path("/dev/shm")
PREFIX = "mk_runtime-"
ID_DIGITS = 12
METRICS_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
# The files that prometheus_client maps in each process. Labels are bounded, and so are the files.
METRIC_FILE_BYTES = {
    **dict.fromkeys(["gauge_livesum", "gauge_mostrecent"], 2**16),
    "counter": 2**18,
    "histogram": 2**20,
}


class RunFolder:
    """Its name is also SGLang's `instance_id`, which SGLang puts in the name of its load file."""

    def __init__(self, parent: Path = SHARED_MEMORY) -> None:
        for folder in parent.glob(PREFIX + "[0-9a-f]" * ID_DIGITS):
            _remove_if_abandoned(folder)
        self.path = parent / (PREFIX + secrets.token_hex(ID_DIGITS // 2))
        try:
            self.path.mkdir(mode=0o700)
            # Locked before it gets its name, so that another start never takes it for abandoned.
            self._lock = (self.path / "new-lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            (self.path / "new-lock").rename(self.path / "lock")
        except OSError as error:
            raise StartupError(f"Cannot write to {parent}: {error.strerror}.") from None

    def remove(self) -> None:
        _remove(self.path)
        self._lock.close()


def reserve(path: Path, size: int) -> None:
    """Allocates a file that will be mapped. On a full disk, writing to a hole in one is SIGBUS."""
    try:
        with path.open("ab") as file:
            os.posix_fallocate(file.fileno(), 0, size)
    except OSError as error:
        raise StartupError(f"Cannot write to {path.parent}: {error.strerror}.") from None


def reserve_metric_files() -> None:
    for kind, size in METRIC_FILE_BYTES.items():
        reserve(Path(os.environ[METRICS_FOLDER], f"{kind}_{os.getpid()}.db"), size)


def _remove_if_abandoned(folder: Path) -> None:
    with contextlib.suppress(OSError):  # It is locked, or not ours, or another start removed it.
        if not folder.is_symlink() and folder.stat().st_uid == os.geteuid():
            with (folder / "lock").open("r+") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(folder)


def _remove(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for load_file in folder.parent.glob(f"sglang_loads_{folder.name}_*.shm"):
            load_file.unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
