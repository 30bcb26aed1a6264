"""Ties a child process to its parent. Nothing here is slow to import."""

import ctypes
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def die_with(parent: int) -> None:
    """Linux sends the signal when the thread that started this process ends."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def in_a_lasting_thread(start: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `start` in a thread that lives as long as the program, and so do its children."""
    if threading.current_thread() is threading.main_thread():
        return start(*args, **kwargs)
    started: Future[Any] = Future()

    def start_and_stay() -> None:
        try:
            started.set_result(start(*args, **kwargs))
        except BaseException as error:
            started.set_exception(error)
        else:
            threading.Event().wait()

    threading.Thread(target=start_and_stay, name="parent", daemon=True).start()
    return started.result()


class DiesWithParent:
    """The target of a spawned process, which ignores signals and ends when its parent does.

    Unpickling a target imports SGLang, which takes many seconds, so `__reduce__` ties first.
    """

    def __init__(self, target: Callable[..., None]) -> None:
        self._parent = os.getpid()
        self._target = target

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        _tie(self._parent)  # A forked process has unpickled nothing.
        self._target(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _tie, (self._parent,), vars(self)


def _tie(parent: int) -> DiesWithParent:
    die_with(parent)
    # A terminal sends Ctrl-C to every process of the server, and systemd does so with SIGTERM.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    return DiesWithParent.__new__(DiesWithParent)
