"""Notices, from a thread of the parent, that a process of the server has failed, died or hung."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

import psutil

from mk_frontend.errors import one_sentence

TICK_SECONDS = 0.1
# A child answers this signal by writing the stacks of its threads to the log.
SHOW_STACKS = signal.SIGUSR1


@dataclass
class Pulse:
    """A loop's heartbeat, which is watched from its first beat on."""

    name: str
    pid: int
    beats: Callable[[], int]
    seen: int = 0
    missed_ticks: int = 0
    """Counted in ticks, so that a suspension of the whole server is not taken for a hang."""

    def silent_seconds(self) -> float:
        beats = self.beats()
        self.missed_ticks = self.missed_ticks + 1 if 0 < beats == self.seen else 0
        self.seen = beats
        return self.missed_ticks * TICK_SECONDS


class Watchdog:
    """Calls `on_fault` once, with a sentence that names the cause."""

    def __init__(
        self,
        children: dict[str, BaseProcess],
        helpers: dict[str, psutil.Process],
        pulses: Sequence[Pulse],
        reports: Connection,
        timeout: float,
        on_fault: Callable[[str], None],
    ) -> None:
        """`helpers` are the children's children. A child that fails says why through `reports`."""
        self.pulses = list(pulses)
        self._children = children
        self._helpers = helpers
        self._reports = reports
        self._timeout = timeout
        self._on_fault = on_fault
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        while not self._stopped.wait(TICK_SECONDS):
            try:
                cause = self._find_fault()
            except Exception as error:  # A server that nobody watches must not go on.
                cause = one_sentence(error, "The watchdog failed")
            if cause and not self._stopped.is_set():
                self._on_fault(cause)
                return

    def _find_fault(self) -> str | None:
        if self._death():
            time.sleep(TICK_SECONDS)  # A helper ends with its parent, and may be seen first.
        death = self._death()
        return self._reports.recv() if self._reports.poll() else death or self._hang()

    def _death(self) -> str | None:
        for name, child in self._children.items():
            if (status := child.exitcode) is not None:
                return describe_end(name, status)
        dead = (name for name, helper in self._helpers.items() if _has_ended(helper))
        return next((f"The {name} died." for name in dead), None)

    def _hang(self) -> str | None:
        for pulse in self.pulses:
            if pulse.silent_seconds() > self._timeout:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pulse.pid, SHOW_STACKS)
                time.sleep(2 * TICK_SECONDS)
                return f"The {pulse.name} hung for {self._timeout:g} s (--watchdog-timeout)."
        return None


def _has_ended(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
    except OSError:  # At the limit on open files, /proc cannot be read. The next tick tries again.
        return False


def describe_end(name: str, status: int) -> str:
    if status >= 0:
        return f"The {name} exited with status {status}."
    hint = ", perhaps because the host ran out of memory" if status == -signal.SIGKILL else ""
    return f"The {name} was ended by signal {-status} ({signal.strsignal(-status)}){hint}."
