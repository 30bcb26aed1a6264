"""A folder that is full or cannot be written stops the start with one sentence."""

import errno
import os
from unittest import mock

import pytest

from mk_frontend.errors import StartupError
from mk_frontend.supervisor.heartbeat import Heartbeat
from support.servers import free_port, run


def test_a_cache_folder_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # Permissions would not stop root.
    monkeypatch.setenv("SGLANG_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    flags = ["--model-path", tmp_path, "--port", free_port(), "--device", "cpu"]
    (line,) = run("mk_runtime.launch_server", *flags).stderr.splitlines()
    assert line.startswith(f"Error: Cannot write compiled kernels to {tmp_path}")
    assert "set SGLANG_CACHE_DIR" in line


def test_a_full_run_folder_is_named(tmp_path):
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with (
        mock.patch("os.posix_fallocate", side_effect=full),
        pytest.raises(StartupError, match=f"Cannot write to {tmp_path}: No space left"),
    ):
        Heartbeat(tmp_path / "beat")
