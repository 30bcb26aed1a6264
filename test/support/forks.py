"""Processes that start in a moment, as forks of one that has already imported SGLang.

A fork's own children are forks too. It cannot use a GPU, and it does not see patches that the test
has made, nor changes to environment variables that are read on import.
"""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import signal
import subprocess
import sys
import threading
from multiprocessing.context import ForkServerProcess
from pathlib import Path
from unittest import mock

import setproctitle

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}  # CUDA does not survive a fork.


class LikePopen:
    """Gives a `multiprocessing` process the methods of `subprocess.Popen`."""

    def poll(self):
        return self.exitcode

    def wait(self, timeout=None):
        self.join(timeout)
        if self.is_alive():
            raise subprocess.TimeoutExpired(self.name, timeout)
        return self.exitcode

    def send_signal(self, number):
        if self.is_alive():
            os.kill(self.pid, number)


class Fork(LikePopen, ForkServerProcess):
    pass


def fork(target, *arguments, stdout, stderr):
    """Calls `target`, which must be importable, in a new session. Output is added to two files."""
    multiprocessing.set_forkserver_preload([__name__, "support.preload"])
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    paths = os.pathsep.join(filter(None, paths))
    with mock.patch.dict(os.environ, NO_GPU, PYTHONPATH=paths, PYTHONSAFEPATH="1"):
        multiprocessing.forkserver.ensure_running()
    stdout.touch()
    stderr.touch()
    process = Fork(target=_enter, args=[os.environ | NO_GPU, stdout, stderr, target, *arguments])
    process.start()
    return process


@contextlib.contextmanager
def forked(log, target, *arguments):
    """A fork that is killed at the end. A test that fails shows the end of its log."""
    process = fork(target, *arguments, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.join()
        print(log.read_text()[-6000:])


def run_as_main(module, *arguments):
    """A target that does what `python -m` does."""
    sys.argv[1:] = map(str, arguments)
    sys.modules.pop(module, None)
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _enter(environment, stdout, stderr, target, *arguments):
    os.setsid()
    setproctitle.getproctitle()  # It cannot find the title once the environment has changed.
    os.environ.update(environment)
    for descriptor, path in [(1, stdout), (2, stderr)]:
        with path.open("a") as output:
            os.dup2(output.fileno(), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=_die_with_the_tests, daemon=True).start()
    multiprocessing.set_start_method("fork", force=True)
    with mock.patch("multiprocessing.set_start_method"):  # SGLang would choose "spawn".
        target(*arguments)


def _die_with_the_tests():
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)
