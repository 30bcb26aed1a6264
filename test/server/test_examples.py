"""Runs what is in examples/."""

import importlib
import os
import re

import pytest

from support.north_answers import THOUGHT, action, text
from support.servers import REPOSITORY, run, run_forked, serving


@pytest.fixture(autouse=True)
def examples(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "examples")


def test_the_tool_loop(tmp_path, monkeypatch, capsys):
    """Random weights call no tools, so a script speaks for the model."""
    example, answer = importlib.import_module("openai_tools"), tmp_path / "answer.txt"
    list_files = example.list_files

    def list_files_and_go_on(folder):
        answer.write_text(f"I see.{THOUGHT}{text('A server.')}")
        return list_files(folder)

    monkeypatch.setattr(example, "list_files", list_files_and_go_on)
    assert run("benchmark.stand_in", tmp_path).returncode == 0
    answer.write_text(f"Look.{THOUGHT}{action(('list_files', {'folder': str(REPOSITORY)}))}")
    flags = ["--load-format", "dummy", "--device", "cpu"]
    with serving(tmp_path, tmp_path / "log", *flags, module="support.scripted_server") as server:
        example.main(server.url)
        call, reply = capsys.readouterr().out.splitlines()
    assert (call, reply) == (f'list_files({{"folder": "{REPOSITORY}"}})', "A server.")
    assert "pyproject.toml" in (tmp_path / "prompt.txt").read_text()


def test_the_sgl_program(smol, capsys):
    importlib.import_module("sgl_program").main(smol.url)
    found = re.findall(r"of (\w+) is (\w+)\. .* year \d{3,4}, .* for \w", capsys.readouterr().out)
    assert found == [("France", "Paris"), ("Japan", "Tokyo")]


def test_the_engine(smol_folder, monkeypatch):
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "")  # A fork cannot use a GPU.
    finished = run_forked("offline_engine", smol_folder)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.startswith("The capital of France is Paris")
    assert "def fibonacci(n):\n" in finished.stdout
