"""Runs the kernel's own source on the CPU, through the headers of test/emulator."""

import contextlib
import dataclasses
import hashlib
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from mk_runtime.jit import SOURCES, Library
from mk_runtime.megakernel import build
from mk_runtime.megakernel import kernel as kernel_module
from mk_runtime.megakernel.geometry import LINE_BYTES, Geometry
from mk_runtime.models.weights import Matrix

HEADERS = Path(__file__).parents[1] / "emulator"
CACHE = Path.home() / ".cache" / "mk_runtime_tests"
FLAGS = ["-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
FLAGS += [
    "-fno-gnu-unique",
    "-U_FORTIFY_SOURCE",
    "-fcf-protection=none",
    "-Wno-volatile",
    "-x",
    "c++",
]


def compile_for_host(source, generated):
    files = sorted(file for top in (HEADERS, source.parent) for file in top.rglob("*.*"))
    files.append(SOURCES / "service" / "forward.h")
    inputs = repr([FLAGS, generated, *(file.read_bytes() for file in files)])
    library = CACHE / f"emulated-{hashlib.sha256(inputs.encode()).hexdigest()[:24]}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            for name, text in generated.items():
                Path(folder, name).write_text(text)
            includes = [f"-I{each}" for each in (HEADERS, SOURCES, folder)]
            subprocess.run(["c++", *FLAGS, *includes, source, "-o", f"{folder}/out"], check=True)
            Path(folder, "out").replace(library)
    return Library(library, "")


@contextlib.contextmanager
def emulated_gpu(sms, batch_sizes=kernel_module.BATCH_SIZES):
    """Inside it, a `Megakernel` takes tensors on the CPU, and is built for `batch_sizes` only."""
    with (
        mock.patch.object(build, "build_library", compile_for_host),
        mock.patch.object(kernel_module, "device_geometry", lambda spec, _: Geometry(spec, sms)),
        mock.patch.object(
            kernel_module, "fault_records", lambda _: torch.zeros(2**16, dtype=torch.int32)
        ),
        mock.patch.object(kernel_module, "BATCH_SIZES", batch_sizes),
        mock.patch("torch.cuda.Stream"),
        mock.patch("torch.cuda.synchronize"),
        mock.patch("torch.cuda.current_stream", lambda _: SimpleNamespace(cuda_stream=0)),
    ):
        yield


def aligned(weights):
    """Puts the matrices close together and on whole lines, as a GPU's allocator does."""
    tensors = [weights.head, *(each.values for layer in weights.layers for each in layer.matrices)]
    tensors += [layer.delta_net.step_and_beta for layer in weights.layers if layer.delta_net]
    arena = torch.empty(sum(tensor.nbytes for tensor in tensors) + LINE_BYTES, dtype=torch.uint8)
    free = arena[-arena.data_ptr() % LINE_BYTES :]

    def move(tensor):
        nonlocal free
        place, free = free[: tensor.nbytes], free[tensor.nbytes :]
        return place.view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def move_layer(layer):
        matrices = {name: each for name, each in vars(layer).items() if isinstance(each, Matrix)}
        moved = {
            name: dataclasses.replace(each, values=move(each.values))
            for name, each in matrices.items()
        }
        if own := layer.delta_net:
            moved["delta_net"] = dataclasses.replace(own, step_and_beta=move(own.step_and_beta))
        return dataclasses.replace(layer, **moved)

    layers = tuple(map(move_layer, weights.layers))
    return dataclasses.replace(weights, head=move(weights.head), layers=layers)
