"""The checks that come before any download. The NVIDIA driver is simulated by a small library."""

import os
import shutil
import subprocess
import sysconfig
from unittest import mock

import pytest

from mk_frontend.flags import parse_flags
from mk_frontend.options import Options
from mk_runtime import startup
from mk_runtime.cuda import driver
from mk_runtime.errors import StartupError
from mk_runtime.runner.placement import choose_placement
from support.paged import north_spec

DRIVER = """
#include <stdlib.h>
int setting(const char* name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }
int cuDriverGetVersion(int* version) { *version = setting("DRIVER_VERSION", 13000); return 0; }
int cuInit(unsigned flags) { return setting("DRIVER_STATUS", 0); }
int cuGetErrorString(int status, const char** text) { *text = "a mismatch"; return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == 75 ? setting("DRIVER_MAJOR", 9) : 0;
  return 0;
}
"""


class ReachedTheDownload(Exception):
    pass


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "libsimulated.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return str(path)


@pytest.fixture
def card(tmp_path, monkeypatch):
    """An H100 on the PCI bus, as Linux lists it."""
    device = tmp_path / "sys/bus/pci/devices/0000:18:00.0"
    device.mkdir(parents=True)
    (device / "vendor").write_text("0x10de\n")
    (device / "class").write_text("0x030200\n")
    monkeypatch.setattr(driver, "ROOT", tmp_path)
    with mock.patch.dict(os.environ):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        yield device


@pytest.fixture
def start(card, library, monkeypatch):
    def download(*args, **kwargs):
        raise ReachedTheDownload

    monkeypatch.setattr(driver, "LIBRARY", library)
    monkeypatch.setattr(startup, "model_folder", download)
    return lambda *flags: startup.prepare(parse_flags(["--model-path", "org/model", *flags]))


@pytest.mark.nvcc
def test_a_sound_machine_gets_to_the_download_with_a_toolkit_for_flashinfer(start):
    os.environ.pop("CUDA_HOME", None)
    with pytest.raises(ReachedTheDownload):
        start()
    assert os.path.isfile(f"{os.environ['CUDA_HOME']}/include/cuda_runtime.h")
    assert shutil.which("ninja")


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("DRIVER_VERSION", "12080", "for CUDA 12.8: install 580 or later"),
        ("DRIVER_STATUS", "803", r"a mismatch \(error 803\): see what nvidia-smi"),
    ],
)
def test_a_driver_that_cannot_serve(start, name, value, advice):
    os.environ[name] = value
    with pytest.raises(StartupError, match=advice):
        start()


def test_a_gpu_without_a_driver_is_an_error_unless_the_user_chooses_the_cpu(start, monkeypatch):
    monkeypatch.setattr(driver, "LIBRARY", "libabsent.so")
    with pytest.raises(StartupError, match=r"no NVIDIA driver.*--gpus all.*--device cpu"):
        start()
    with pytest.raises(ReachedTheDownload):
        start("--device", "cpu")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with pytest.raises(ReachedTheDownload):
        start()


def test_other_cards_do_not_count(card):
    (card / "vendor").write_text("0x8086\n")
    assert not driver.has_gpu()


def test_a_gpu_that_is_not_there(start):
    with pytest.raises(StartupError, match="--base-gpu-id is 1, but the last GPU is 0"):
        start("--base-gpu-id", "1")


def test_only_hopper_needs_compilers(start, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(StartupError, match=r"needs nvcc: run pip install"):
        start()
    os.environ["DRIVER_MAJOR"] = "8"
    with pytest.raises(ReachedTheDownload):
        start()


@pytest.mark.nvcc
def test_the_megakernel_is_refused_on_the_cpu(start):
    with pytest.raises(StartupError, match="megakernel needs a Hopper GPU"):
        start("--device", "cpu", "--decode-backend", "megakernel")


@pytest.mark.nvcc
def test_missing_tools_are_named(start, tmp_path, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    with pytest.raises(StartupError, match="install python3-dev"):
        start()
    os.environ["CXX"] = "absent++"
    with pytest.raises(StartupError, match=r"install g\+\+"):
        start()


def test_a_compiler_that_fails_is_quoted(start, tmp_path):
    nvcc = tmp_path / "bin" / "nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text('#!/bin/sh\n[ "$1" = --version ] || { echo "a.h:1: error: too new"; exit 1; }')
    nvcc.chmod(0o755)
    os.environ["CUDA_HOME"] = str(tmp_path)
    with pytest.raises(StartupError, match=rf"{nvcc} could not .* a\.h:1: error: too new"):
        start()


def test_a_gpu_that_only_torch_cannot_use_does_not_move_the_model_to_the_cpu(card, monkeypatch):
    def fail():
        raise RuntimeError("CUDA unknown error. More words")

    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.cuda.init", fail)
    with pytest.raises(StartupError, match=r"PyTorch reports: CUDA unknown error\. --device cpu"):
        choose_placement(Options("north"), north_spec(1))
