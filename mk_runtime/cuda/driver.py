"""Asks the NVIDIA driver about the GPU, and says what to do if PyTorch could not use it."""

import ctypes
import importlib.metadata
import os
from pathlib import Path

from mk_runtime.errors import StartupError

LIBRARY = "libcuda.so.1"
ROOT = Path("/")
_CUDA_13 = 13_000
_NVIDIA, _DISPLAY_CONTROLLER = "0x10de", "0x03"  # A PCI vendor and class.
_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


def has_gpu() -> bool:
    """With or without a driver. A GPU that the user has hidden does not count."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return any(ROOT.glob("dev/nvidia[0-9]*")) or any(
        (device / "vendor").read_text().startswith(_NVIDIA)
        and (device / "class").read_text().startswith(_DISPLAY_CONTROLLER)
        for device in ROOT.glob("sys/bus/pci/devices/*")
    )


def unusable_gpu(cause: str) -> StartupError:
    return StartupError(f"Cannot use --device cuda, as {cause}. --device cpu needs no GPU.")


def compute_capability(gpu_id: int) -> tuple[int, ...]:
    """Raises StartupError if the driver or PyTorch cannot use this GPU."""
    try:
        cuda = ctypes.CDLL(LIBRARY)
    except OSError:
        raise unusable_gpu(
            "there is no NVIDIA driver: install 580 or later, and start a container with --gpus all"
        ) from None

    def call(name: str, *arguments: object) -> None:
        if status := getattr(cuda, name)(*arguments):
            text = ctypes.c_char_p()
            cuda.cuGetErrorString(status, ctypes.byref(text))
            cause = f"{(text.value or b'a failure').decode()} (error {status})"
            raise unusable_gpu(f"the driver reports {cause}: see what nvidia-smi says")

    def ask(name: str, *arguments: int) -> int:
        call(name, ctypes.byref(answer := ctypes.c_int()), *arguments)
        return answer.value

    # The library's version counts, since a compatibility package lets an older driver run CUDA 13.
    if (version := ask("cuDriverGetVersion")) < _CUDA_13:
        release = f"{version // 1000}.{version % 1000 // 10}"
        raise unusable_gpu(f"the NVIDIA driver is for CUDA {release}: install 580 or later")
    if (torch := importlib.metadata.version("torch")).endswith("+cpu"):
        raise unusable_gpu(f"torch {torch} was built without CUDA: install the build from PyPI")
    call("cuInit", 0)
    if gpu_id >= (gpus := ask("cuDeviceGetCount")):
        raise StartupError(f"--base-gpu-id is {gpu_id}, but the last GPU is {gpus - 1}.")
    device = ask("cuDeviceGet", gpu_id)
    return tuple(ask("cuDeviceGetAttribute", each, device) for each in _CAPABILITY_ATTRIBUTES)
