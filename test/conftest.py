"""Skips the tests that this machine cannot run, and tells the slow ones from the others."""

import functools
import os
from pathlib import Path

import pytest

from mk_runtime.cuda.toolkit import find_nvcc
from mk_runtime.errors import StartupError

# With more threads than free cores, PyTorch spends most of its time waiting for one of them.
os.environ.setdefault("OMP_NUM_THREADS", "1")

SERVER_TESTS = Path(__file__).with_name("server")


@functools.cache
def why_no_gpu():
    import torch

    if not torch.cuda.is_available():
        return "needs a Hopper GPU, and there is no CUDA device"
    if torch.cuda.get_device_capability() != (9, 0):
        return f"needs a Hopper GPU, not {torch.cuda.get_device_name()}"
    return None


@functools.cache
def why_no_nvcc():
    try:
        find_nvcc()
    except StartupError:
        return "needs nvcc"
    return None


@pytest.hookimpl(tryfirst=True)  # before -m chooses by the markers
def pytest_collection_modifyitems(items):
    for item in items:
        if SERVER_TESTS in item.path.parents:
            item.add_marker(pytest.mark.slow)
        for marker, why_not in (("gpu", why_no_gpu), ("nvcc", why_no_nvcc)):
            if item.get_closest_marker(marker):
                item.add_marker(pytest.mark.slow)
                if reason := why_not():
                    item.add_marker(pytest.mark.skip(reason=reason))
    # Workers take a file at a time. With the quick files last, they finish together.
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)
