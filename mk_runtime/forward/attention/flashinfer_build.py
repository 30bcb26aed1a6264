"""Points FlashInfer's compiler and linker at the toolkit that builds our own kernels."""

import contextlib
import ctypes
import hashlib
import os
import sysconfig
from pathlib import Path

import psutil

from mk_runtime.cuda import driver
from mk_runtime.cuda.toolkit import toolkit_home
from mk_runtime.jit import cache_folder


def configure_flashinfer() -> None:
    """Call it before FlashInfer is imported, which remembers the first toolkit that it finds."""
    home = toolkit_home()
    os.environ["CUDA_HOME"] = str(home)
    # It runs ninja, which lies beside Python in an environment that may not be activated.
    _extend("PATH", sysconfig.get_path("scripts"), os.pathsep)
    if not (home / "lib64" / "stubs").is_dir():
        _extend("FLASHINFER_EXTRA_LDFLAGS", f"-L{_linker_names(home)}", " ")


def _extend(variable: str, entry: str, separator: str) -> None:
    entries = os.environ.get(variable, "").split(separator)
    os.environ[variable] = separator.join(dict.fromkeys(filter(None, [*entries, entry])))


def _linker_names(home: Path) -> Path:
    """A folder for -lcudart and -lcuda: PyPI's toolkit has neither name without a version."""
    ctypes.CDLL(driver.LIBRARY)  # Only the loader knows where the driver is.
    mapped = (Path(each.path) for each in psutil.Process().memory_maps())
    targets = [*home.glob("lib/libcudart.so.*"), *(f for f in mapped if f.match("libcuda.so*"))]
    folder = cache_folder() / f"links-{hashlib.sha256(repr(targets).encode()).hexdigest()[:24]}"
    folder.mkdir(parents=True, exist_ok=True)
    for target in targets:
        with contextlib.suppress(FileExistsError):
            (folder / f"{target.name.partition('.')[0]}.so").symlink_to(target)
    return folder
