"""The `mk-runtime` command and the back end of `sglang serve`, as pyproject.toml names them."""

import importlib.metadata
import os
import pkgutil
import subprocess
import sys
import tomllib

import pytest

from support.servers import REPOSITORY, free_port

PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]


@pytest.fixture
def mk_runtime(monkeypatch, capsys):
    """Returns the exit status and the output."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["mk-runtime", *map(str, words)])
        with pytest.raises(SystemExit) as ending:
            pkgutil.resolve_name(PROJECT["scripts"]["mk-runtime"])()
        return ending.value.code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("command", [[], ["serve"]])
def test_the_version(mk_runtime, command):
    assert mk_runtime(*command, "--version") == (0, f"mk-runtime {PROJECT['version']}\n")


@pytest.mark.parametrize("flag", [[], ["--model-path"]])
def test_the_model_may_come_first_without_its_flag(mk_runtime, tmp_path, flag):
    status, _ = mk_runtime("serve", *flag, tmp_path, "--port", free_port(), "--device", "cpu")
    assert status.startswith(f"Error: Cannot read {tmp_path}/config.json")


def test_a_missing_model_or_command_is_named(mk_runtime):
    assert "--model-path is required" in mk_runtime("serve")[0]
    status, output = mk_runtime("org/model")
    assert status == 2
    assert "serve" in output


@pytest.mark.slow
def test_sglang_serve_hands_over_only_when_asked(monkeypatch, tmp_path):
    from sglang.cli import serve_backends

    group = serve_backends.SERVE_BACKENDS_GROUP
    entries = [
        importlib.metadata.EntryPoint(*e, group) for e in PROJECT["entry-points"][group].items()
    ]
    monkeypatch.setattr(serve_backends, "entry_points", lambda group: entries)
    monkeypatch.setattr(os, "execv", lambda program, command: commands.append(command))
    commands = []
    registry = serve_backends.ServeBackendRegistry({"llm": serve_backends.ServeBackend(1, print)})
    flags = ("--model-path", str(tmp_path), "--tp", "2")
    request = serve_backends.ServeRequest(flags, str(tmp_path))
    assert registry.auto_detect(request).name == "llm"
    registry.get("mk-runtime").backend.run(request)
    finished = subprocess.run(*commands, capture_output=True, text=True)
    assert finished.stderr.startswith("Error: --tp-size 2 is not supported")
