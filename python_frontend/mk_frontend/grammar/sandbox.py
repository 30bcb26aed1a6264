"""Runs a function in throw-away processes, so that a crash or an endless job costs nothing else."""

import faulthandler
import gc
import os
import resource
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import psutil
import setproctitle

NICENESS = 10
POLL_SECONDS = 0.05
TITLE = "mk_runtime::sandbox"


class JobFailed(Exception):
    pass


class Sandbox:
    """Each job is a fork of this process as it is now, so make it before CUDA and sockets."""

    def __init__(self, work: Callable[..., Any], seconds: int, memory_bytes: int) -> None:
        self._limits = f"{seconds} s or {memory_bytes / 2**30:g} GiB"
        self._jobs, theirs = socket.socketpair()
        if os.fork() == 0:
            try:
                _serve(theirs, work, seconds, memory_bytes)
            finally:
                os._exit(0)
        theirs.close()

    def start(self, *arguments: Any) -> "Job":
        """Any thread may call it."""
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._jobs, [b"."], [theirs.fileno()])
        return Job(Connection(ours.detach()), arguments, self._limits)


class Job:
    """Its methods wait without the GIL."""

    def __init__(self, connection: Connection, arguments: Any, limits: str) -> None:
        self._connection = connection
        self._limits = limits
        connection.send(arguments)
        self._pid = connection.recv()

    def wait(self, seconds: float, is_abandoned: Callable[[], bool]) -> bool:
        """Whether it has ended, or has been abandoned."""
        deadline = time.monotonic() + seconds
        while not (self._connection.poll(POLL_SECONDS) or is_abandoned()):
            if time.monotonic() > deadline:
                return False
        return True

    def result(self) -> Any:
        """Raises JobFailed."""
        try:
            result = self._connection.recv()
        except (EOFError, OSError):
            raise JobFailed(f"it crashed, or took more than {self._limits}") from None
        finally:
            self._connection.close()
        if isinstance(result, JobFailed):
            raise result
        return result

    def kill(self) -> None:
        with self._connection, suppress(ProcessLookupError):
            if not self._connection.poll():  # Otherwise its id may be another process's by now.
                os.kill(self._pid, signal.SIGKILL)


def _serve(jobs: socket.socket, work: Callable[..., Any], seconds: int, memory_bytes: int) -> None:
    """Ends when the other end of `jobs` closes, and takes its running jobs with it."""
    os.setpgid(0, 0)
    setproctitle.setproctitle(TITLE)
    # The parent's pipes must close when it dies.
    os.closerange(3, jobs.fileno())
    os.closerange(jobs.fileno() + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    os.nice(NICENESS)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Leaves no zombies.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    gc.disable()  # A collection would copy pages, and could close a descriptor that is in new use.
    while descriptors := socket.recv_fds(jobs, 1, 1)[1]:
        if os.fork() == 0:
            _do_job(Connection(descriptors[0]), work, seconds, memory_bytes)
        os.close(descriptors[0])
    os.killpg(0, signal.SIGKILL)


def _do_job(
    connection: Connection, work: Callable[..., Any], seconds: int, memory_bytes: int
) -> NoReturn:
    try:
        signal.alarm(seconds)
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        limit = psutil.Process().memory_info().data + memory_bytes
        with suppress(ValueError):  # There is a lower limit already.
            resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        arguments = connection.recv()
        connection.send(os.getpid())
        connection.send(work(*arguments))
    except Exception as error:
        connection.send(JobFailed(str(error) or type(error).__name__))
    finally:
        os._exit(0)
