"""A killed server leaves no process, and the next start removes its files and no others."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from mk_frontend.errors import StartupError
from mk_frontend.supervisor.run_folder import RunFolder
from support.servers import alive, wait_until

HOLDS_A_FOLDER = """
import pathlib, sys, time
from mk_frontend.supervisor.run_folder import RunFolder
folder = RunFolder(pathlib.Path(sys.argv[1]))
(folder.path.parent / f"sglang_loads_{folder.path.name}_0a1b2c3d.shm").touch()
print(folder.path.name, flush=True)
time.sleep(900)
"""
# Unpickling the target takes as long as a sleep, as it would take to import SGLang.
SPAWNS_A_SLOW_CHILD = """
import multiprocessing, time
from mk_frontend.supervisor.die_with_parent import DiesWithParent
class Slow:
    def __reduce__(self):
        return exec, ("import os, time; print(os.getpid(), flush=True); time.sleep(900)",)
multiprocessing.get_context("spawn").Process(target=DiesWithParent(Slow())).start()
"""
STARTS_A_REPLICA = """
import subprocess, time
from mk_runtime.server_process import tie_to_this_process
print(subprocess.Popen(["sleep", "900"], preexec_fn=tie_to_this_process()).pid, flush=True)
time.sleep(900)
"""


@pytest.fixture
def start():
    """Runs a program, and returns it with its first line."""
    programs = []

    def start(code, *arguments):
        command = [sys.executable, "-P", "-c", code, *arguments]
        programs.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return programs[-1], programs[-1].stdout.readline().strip()

    yield start
    for program in programs:
        program.kill()
        program.wait()


def test_only_a_dead_servers_files_are_removed(start, tmp_path):
    (dead, dead_name), _ = start(HOLDS_A_FOLDER, tmp_path), start(HOLDS_A_FOLDER, tmp_path)
    for name in ("sem.mp-abcdefgh", "sglang_loads_0123456789ab_0a1b2c3d.shm"):
        (tmp_path / name).touch()
    (tmp_path / "mk_runtime-0123456789ab").mkdir()  # A start that has yet to take its lock.
    (notes := tmp_path / "mk_runtime-notes").mkdir()
    (notes / "lock").touch()
    (tmp_path / "mk_runtime-aaaaaaaaaaaa").symlink_to(notes)
    before = set(tmp_path.rglob("*"))
    dead.kill()
    dead.wait()

    RunFolder(tmp_path).remove()
    removed = {str(path.relative_to(tmp_path)) for path in before ^ set(tmp_path.rglob("*"))}
    assert removed == {dead_name, f"{dead_name}/lock", f"sglang_loads_{dead_name}_0a1b2c3d.shm"}


def test_servers_that_start_at_once_keep_their_folders(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        folders = list(pool.map(RunFolder, [tmp_path] * 40))
    assert set(tmp_path.iterdir()) == {folder.path for folder in folders}


def test_a_missing_shared_memory_folder_is_named(tmp_path):
    with pytest.raises(StartupError, match=r"Cannot write to .*shm: No such file"):
        RunFolder(tmp_path / "shm")


@pytest.mark.parametrize("code", [SPAWNS_A_SLOW_CHILD, STARTS_A_REPLICA], ids=["child", "replica"])
def test_a_process_that_is_still_starting_dies_with_its_parent(start, code):
    parent, pid = start(code)
    child = psutil.Process(int(pid))
    parent.kill()
    wait_until(lambda: not alive([child]))
