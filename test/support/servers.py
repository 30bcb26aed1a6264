"""Starts servers and commands with the flags that a user would give."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import requests
import torch

from support.forks import Fork, fork, run_as_main

REPOSITORY = Path(__file__).parents[2]
TIMEOUT = 900  # seconds, for a first start that compiles on a busy machine


@dataclass
class Server:
    url: str
    process: subprocess.Popen | Fork
    log: Path
    headers: dict

    def get(self, route):
        return requests.get(self.url + route, headers=self.headers, timeout=TIMEOUT)

    def post(self, route, body=None, stream=False):
        return requests.post(
            self.url + route, json=body, headers=self.headers, stream=stream, timeout=TIMEOUT
        )

    def generate(self, **body):
        response = self.post("/generate", body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, **body):
        """A streamed `/generate`. Closing the iterator hangs up."""
        with self.post("/generate", body | {"stream": True}, stream=True) as response:
            assert response.status_code == 200, response.text
            for line in response.iter_lines(chunk_size=None):
                if line.startswith(b"data: {"):
                    yield json.loads(line.removeprefix(b"data: "))

    def load(self):
        return self.get("/v1/loads").json()["loads"][0]

    def flush(self):
        """Waits for earlier requests to end, since a busy server refuses."""
        wait_until(lambda: self.post("/flush_cache").ok)

    def client(self):
        from openai import OpenAI

        return OpenAI(base_url=self.url + "/v1", api_key="unused", max_retries=0)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.05)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def command(module, *arguments):
    # With -P, a checkout without the compiled decode thread does not hide the installed package.
    isolation = ["-P"] if module.startswith("mk_runtime") else []
    return [sys.executable, *isolation, "-m", module, *map(str, arguments)]


def run(module, *arguments):
    return subprocess.run(
        command(module, *arguments),
        cwd=REPOSITORY,
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )


def run_forked(module, *arguments):
    """As `run`, for a command that imports SGLang."""
    with tempfile.TemporaryDirectory() as folder:
        stdout, stderr = Path(folder, "stdout"), Path(folder, "stderr")
        process = fork(run_as_main, module, *arguments, stdout=stdout, stderr=stderr)
        try:
            status = process.wait(TIMEOUT)
        finally:
            process.kill()
        return subprocess.CompletedProcess(module, status, stdout.read_text(), stderr.read_text())


@contextlib.contextmanager
def serving(model, log, *flags, api_key=None, module="mk_runtime.launch_server", cold=False):
    """A fork, unless it is `cold` or will use a GPU. A cold start imports SGLang three times."""
    port = free_port()
    flags = ["--model-path", model, "--port", port, *flags]
    flags += ["--api-key", api_key] if api_key else []
    with log.open("w") as output:
        if cold or ("cpu" not in flags and torch.cuda.is_available()):
            launch, folder = command(module, *flags), REPOSITORY / "test"
            process = subprocess.Popen(launch, cwd=folder, stdout=output, stderr=output)
        else:
            process = fork(run_as_main, module, *flags, stdout=log, stderr=log)
    try:
        wait_until(lambda: "Ready at" in log.read_text() or process.poll() is not None, TIMEOUT)
        assert process.poll() is None, log.read_text()
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        yield Server(f"http://127.0.0.1:{port}", process, log, headers)
    finally:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(20)
        process.kill()  # Its children die with it.
        process.wait()
        print(log.read_text()[-6000:])


def alive(processes):
    def runs(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if runs(process)]
