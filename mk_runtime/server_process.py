"""A server in a child process, for `Runtime` and for the replicas behind a router."""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from mk_frontend.supervisor.die_with_parent import die_with, in_a_lasting_thread
from mk_runtime.errors import StartupError

STOP_SECONDS = 20


class ServerProcess:
    """Copies the server's output to stderr, each line after `label`."""

    def __init__(self, flags: Sequence[str], host: str, port: int, label: str = "") -> None:
        self.url = base_url(host, port)
        # With -P, a checkout in the working directory does not hide the installed package.
        command = [sys.executable, "-P", "-m", "mk_runtime.launch_server", *flags]
        self._process: subprocess.Popen[str] = in_a_lasting_thread(
            subprocess.Popen,
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            preexec_fn=tie_to_this_process(),
        )
        self.pid = self._process.pid
        self._ready = threading.Event()
        self._error = "The server ended before it was ready."
        self._reader = threading.Thread(target=self._read, args=[label], daemon=True)
        self._reader.start()

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def wait_until_ready(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._ready.wait(0.1):
            if not self.running:
                self._reader.join(STOP_SECONDS)
                raise StartupError(self._error)
            if time.monotonic() > deadline:
                raise TimeoutError(f"The server was not ready within {seconds} seconds.")

    def stop(self) -> None:
        stop(self._process)

    def _read(self, label: str) -> None:
        for line in self._process.stdout or ():
            sys.stderr.write(label + line)
            if "Ready at " in line:
                self._ready.set()
            elif line.startswith("Error: "):
                self._error = line.removeprefix("Error: ").strip()


def tie_to_this_process() -> Callable[[], None]:
    """A `preexec_fn`."""
    return functools.partial(die_with, os.getpid())


def stop(process: subprocess.Popen[Any]) -> None:
    process.send_signal(signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(STOP_SECONDS)
    process.kill()  # A server's children die with it.
    process.wait()


def base_url(host: str, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def free_port(host: str) -> int:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as listener:
        return listener.getsockname()[1]
