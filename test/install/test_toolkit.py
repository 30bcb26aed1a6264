"""Which toolkit is chosen, among simulated ones. `wheel_check.py` compiles with PyPI's own."""

import ctypes
import os
import subprocess
from pathlib import Path

import pytest

from mk_runtime.cuda import driver
from mk_runtime.cuda.toolkit import find_nvcc, toolkit_home
from mk_runtime.forward.attention.flashinfer_build import configure_flashinfer

PARTS = ["nvidia_cuda_nvcc", "nvidia_cuda_crt", "nvidia_nvvm", "nvidia_cuda_runtime"]


def script(path, line="exit 0"):
    path.parent.mkdir(parents=True)
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a toolkit into site-packages as pip would, with this version of nvcc."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    os.environ.pop("CUDA_HOME", None)

    def install(nvcc_version):
        for name in PARTS:
            version = nvcc_version if name == PARTS[0] else "13.0.96"
            folder = tmp_path / "site" / f"{name}-{version}.dist-info"
            folder.mkdir(parents=True)
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path / "site")
        return script(tmp_path / "site/nvidia/cu13/bin/nvcc")

    return install


def test_the_users_toolkit_comes_before_pypis_and_that_before_the_systems(install, tmp_path):
    pypi = install("13.0.88")
    os.environ["PATH"] = str(script(tmp_path / "system/nvcc").parent)
    assert find_nvcc() == pypi
    os.environ["CUDA_HOME"] = str(tmp_path / "own")
    assert find_nvcc() == pypi  # As in an image that has only CUDA's runtime.
    assert script(tmp_path / "own/bin/nvcc") == find_nvcc()


def test_an_nvcc_of_another_release_than_its_headers_is_passed_over(install, tmp_path):
    install("13.5.37")
    system = script(tmp_path / "system/nvcc", "echo '#$ _HERE_=/opt/cuda/bin' >&2")
    os.environ["PATH"] = str(system.parent)
    assert (find_nvcc(), toolkit_home()) == (system, Path("/opt/cuda"))


def test_flashinfers_link_line_works_with_pypis_layout(install, tmp_path, monkeypatch):
    def link(output, source, *flags):
        output.parent.mkdir(exist_ok=True)
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", output, *flags]
        subprocess.run(command, input=source, text=True, check=True)
        return str(output)

    home = install("13.0.88").parents[1]
    link(home / "lib/libcudart.so.13", "int runtime() { return 1; }")
    library = link(tmp_path / "driver/libcuda.so.1", "int driver() { return 2; }")
    monkeypatch.setattr(driver, "LIBRARY", library)
    os.environ |= {"MK_CACHE_DIR": str(tmp_path), "FLASHINFER_EXTRA_LDFLAGS": "-lm"}
    configure_flashinfer()
    configure_flashinfer()
    own, ours = os.environ["FLASHINFER_EXTRA_LDFLAGS"].split()
    assert (own, os.environ["CUDA_HOME"]) == ("-lm", str(home))
    source = "int runtime(), driver(); int both() { return runtime() + driver(); }"
    both = link(tmp_path / "both.so", source, "-lcudart", "-lcuda", ours, f"-Wl,-rpath,{ours[2:]}")
    assert ctypes.CDLL(both).both() == 3
