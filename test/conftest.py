"""Skips the tests that this machine cannot run, and says why."""

import functools

import pytest

from mk_runtime.cuda.toolkit import find_nvcc
from mk_runtime.errors import StartupError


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
        return "needs nvcc, which is not on PATH, in CUDA_HOME or in /usr/local/cuda"
    return None


def pytest_collection_modifyitems(items):
    for item in items:
        for marker, why_not in (("gpu", why_no_gpu), ("nvcc", why_no_nvcc)):
            if item.get_closest_marker(marker) and (reason := why_not()):
                item.add_marker(pytest.mark.skip(reason=reason))
