"""Finds the one CUDA toolkit that compiles both our kernels and FlashInfer's."""

import importlib.metadata
import os
import re
import shutil
import subprocess
from pathlib import Path

from mk_runtime.errors import StartupError

REQUIREMENT = "cuda-toolkit[nvcc,cccl]==13.0.*"
# The compiler's parts and the runtime's headers work together only within one CUDA release.
_PYPI_PARTS = ("nvidia-cuda-nvcc", "nvidia-cuda-crt", "nvidia-nvvm", "nvidia-cuda-runtime")


def find_nvcc() -> Path:
    """The first of: the user's CUDA_HOME, the toolkit from PyPI, PATH and /usr/local/cuda."""
    homes = [os.environ.get("CUDA_HOME"), _pypi_toolkit()]
    candidates = [
        *(f"{home}/bin/nvcc" for home in homes if home),
        "nvcc",
        "/usr/local/cuda/bin/nvcc",
    ]
    for candidate in candidates:
        if found := shutil.which(candidate):
            return Path(found).absolute()
    raise StartupError(
        f'Compiling the kernels needs nvcc: run pip install "{REQUIREMENT}", '
        "or set CUDA_HOME to a CUDA 13 toolkit."
    )


def toolkit_home() -> Path:
    """Asks nvcc, since the file on PATH may be a script that runs the real one."""
    nvcc = find_nvcc()
    steps = subprocess.run([nvcc, "--dryrun", "-E", "any.cu"], capture_output=True, text=True)
    here = re.search(r"^#\$ _HERE_=(.+)$", steps.stderr, re.MULTILINE)
    return Path(here[1] if here else nvcc.parent).parent


def _pypi_toolkit() -> str | None:
    try:
        parts = [importlib.metadata.distribution(name) for name in _PYPI_PARTS]
    except importlib.metadata.PackageNotFoundError:
        return None
    releases = {tuple(part.version.split(".")[:2]) for part in parts}
    return str(parts[0].locate_file("nvidia/cu13")) if len(releases) == 1 else None
