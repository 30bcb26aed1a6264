"""`make test-agents` runs these tests, with the agents' folder in MK_TEST_AGENTS."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
from multiprocessing.connection import Listener
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from agents.model import Model, write_files
from agents.programs import AGENTS, documented
from agents.session import Session
from support.servers import serving


@pytest.fixture(scope="session")
def path():
    if not (folder := os.environ.get("MK_TEST_AGENTS")):
        pytest.skip("`make test-agents` installs the real agents and runs this")
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], "The agents must run in a network namespace with only loopback."
    modules = Path(folder, "node_modules").absolute()
    (ripgrep,) = modules.glob("@openai/*/vendor/*/*/rg")  # OpenCode would download its own.
    return os.pathsep.join([str(modules / ".bin"), str(ripgrep.parent), os.environ["PATH"]])


@pytest.fixture(scope="session", params=["north", "qwen3", "qwen3-coder", "qwen3.6", "qwen3.8"])
def model(request, path, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_files(request.param, folder)
    words = shlex.split(documented("Clients and coding agents").replace("\\\n", ""))
    flags = [*words[words.index("--model-path") + 2 :], "--port", 30000, "--load-format", "dummy"]
    log = folder / "log"
    with (
        Listener(str(folder / "relay")) as listener,
        serving(folder, log, *flags, "--skip-server-warmup", module="benchmark.relay_server"),
    ):
        yield Model(request.param, AutoTokenizer.from_pretrained(folder), listener.accept(), log)


@pytest.fixture(params=AGENTS, ids=lambda agent: agent.name)
def agent(request):
    return request.param


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    return folder


@pytest.fixture
def start(model, agent, project, path, tmp_path):
    """Gives the agent a task, in an empty environment and a new home."""
    (home := tmp_path / "home").mkdir()
    logged_before = len(model.log.read_text())
    processes, output = [], (tmp_path / "output").open("w")

    def start(task):
        processes.append(
            subprocess.Popen(
                ["bash", "-c", agent.set_up(home, project, task)],
                cwd=project,
                env={"HOME": str(home), "PATH": path},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        )
        return Session(model, processes[-1])

    yield start
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    while model.connection.poll():
        model.answer(model.connection.recv()[0].id, "", "", "")
    output.close()
    log = model.log.read_text()[logged_before:]
    print(Path(output.name).read_text()[-1500:], log[-1500:])
    # An agent hides a refusal by trying again with fewer features, or by compacting early.
    assert "Refused a request" not in log
