"""Installs a built wheel, hides the system's CUDA toolkit, and compiles every kind of kernel.

Run it with `make test-wheel`. It takes minutes, so pytest leaves it out. It needs no GPU, and so
only links and loads the kernels: where there is no driver, an empty library stands in for it.
Given a folder, it works there, and a later run finds the kernels that this one compiled.
"""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
TOOLKIT_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CPATH", "LIBRARY_PATH", "PYTHONPATH")


def run(*command, **settings):
    subprocess.run([str(word) for word in command], check=True, **settings)


def install_and_check(folder):
    python, uv = folder / "venv/bin/python", [sys.executable, "-m", "uv", "--quiet"]
    run(*uv, "build", "--python", sys.executable, "--out-dir", folder, REPOSITORY)
    run(*uv, "venv", "--clear", "--python", sys.executable, folder / "venv")
    (wheel,) = folder.glob("*.whl")
    run(*uv, "pip", "install", "--python", python, "-c", REPOSITORY / "constraints.txt", wheel)

    environment = {name: os.environ[name] for name in os.environ.keys() - TOOLKIT_VARIABLES}
    environment |= dict.fromkeys(["MK_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE"], str(folder))
    environment["FLASHINFER_CUDA_ARCH_LIST"] = "9.0a"
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        driver = folder / "libcuda.so.1"
        run("cc", "-shared", "-xc", os.devnull, f"-Wl,-soname,{driver.name}", "-o", driver)
        environment["LD_LIBRARY_PATH"] = str(folder)
    namespace = ["unshare", "--map-root-user", "--mount"]
    run(*namespace, python, Path(__file__).resolve(), "inside", cwd=folder, env=environment)


def hide_the_systems_toolkit():
    """The mounts are seen only in this process's own namespace."""
    for home in {path.resolve() for path in Path("/usr/local").glob("cuda*")}:
        run("mount", "-t", "tmpfs", "hidden", home)
    while nvcc := shutil.which("nvcc"):
        run("mount", "--bind", os.devnull, nvcc)


def compile_everything():
    import torch

    from mk_runtime import jit
    from mk_runtime.cuda.toolkit import toolkit_home
    from mk_runtime.decode.device import build_sampler
    from mk_runtime.forward.attention.flashinfer_build import configure_flashinfer
    from mk_runtime.megakernel.build import build_kernels
    from mk_runtime.megakernel.geometry import Geometry
    from mk_runtime.models.config import spec_from_config

    assert toolkit_home().is_relative_to(sys.prefix) and jit.SOURCES.is_relative_to(sys.prefix)
    jit.check_compilers()
    spec = spec_from_config(json.loads((REPOSITORY / "test/data/north-mini-code.json").read_text()))
    for library in [*build_kernels(Geometry(spec, 132), [1]), build_sampler(spec.vocab_size)]:
        print("Loaded", ctypes.CDLL(library.path), flush=True)

    configure_flashinfer()
    from flashinfer.jit import gen_batch_prefill_module

    dtypes = [torch.bfloat16] * 3 + [torch.int32]
    variant = gen_batch_prefill_module("fa2", *dtypes, 64, 64, 0, False, False, False)
    assert variant.build_and_load().paged_run
    print("Loaded", variant.name, flush=True)


def check_the_commands():
    scripts = Path(sys.executable).parent
    version = subprocess.check_output([scripts / "mk-runtime", "--version"], text=True)
    through_sglang = [scripts / "sglang", "serve", "--model-type", "mk-runtime", "--version"]
    assert subprocess.check_output(through_sglang, text=True) == version
    run(sys.executable, "-c", "import mk_frontend.server, mk_runtime.decode.threaded")
    print("Passed:", version.strip())


if __name__ == "__main__":
    if sys.argv[1:] == ["inside"]:
        hide_the_systems_toolkit()
        compile_everything()
        check_the_commands()
    else:
        with tempfile.TemporaryDirectory() as scratch:
            install_and_check(Path(sys.argv[1] if sys.argv[1:] else scratch).resolve())
