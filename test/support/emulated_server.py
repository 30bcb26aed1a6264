"""Lets the scheduler process decode through the megakernel, its sampler and thread, on a CPU."""

import contextlib
import re
from unittest import mock

import torch

from mk_runtime.decode import device
from mk_runtime.jit import SOURCES
from mk_runtime.megakernel import launcher
from mk_runtime.megakernel.geometry import LINE_BYTES
from mk_runtime.runner import placement
from support.emulator import CACHE, compile_for_host, emulated_gpu

# Fewer threads for the same work, and launches in a host compiler's syntax.
REWRITES = {
    r"\b(kBlocks|kLookupBlocks|kCopyBlocks) = \d+": r"\1 = 1",
    r"\b(kThreads|kLookupThreads|kInputThreads) = \d+": r"\1 = 64",
    r"(\w+(?:<\w+>)?)\s*<<<(.*?)>>>": r"emulator::configure(\1, \2)",
    r'extern "C" (?!{)': 'extern "C" __attribute__((visibility("default"))) ',
}


def build_sampler(vocabulary):
    files = {}
    for file in sorted((SOURCES / "sampler").iterdir()):
        text = file.read_text().replace('#include "sampler/', '#include "emulated_')
        for pattern, replacement in REWRITES.items():
            text = re.sub(pattern, replacement, text, flags=re.DOTALL)
        files[f"emulated_{file.name}"] = text
    files["unused.h"] = (SOURCES / "service" / "device.h").read_text()  # For the cache's key.
    source = CACHE / f"sampler-{vocabulary}" / "sampler.cpp"
    source.parent.mkdir(parents=True, exist_ok=True)
    source.write_text(
        f'#define MK_VOCABULARY {vocabulary}\n#include "sampler_runtime.h"\n'
        '#include "emulated_device.cu"\n'
    )
    return compile_for_host(source, files)


@contextlib.contextmanager
def emulated_server(sms, batch_sizes):
    arena, tables = torch.empty(1 << 24, dtype=torch.uint8), launcher.WeightTables
    free = arena[-arena.data_ptr() % LINE_BYTES :]

    def tables_of_aligned(geometry, weights, drafting):
        """Moves the matrices close together and onto whole lines, as a GPU's allocator has them."""
        nonlocal free
        outer = [drafting.head.values, drafting.projection.values] if drafting else [weights.head]
        outer += [layer.delta_net.step_and_beta for layer in weights.layers if layer.delta_net]
        for tensor in outer + [each.values for layer in weights.layers for each in layer.matrices]:
            if tensor.untyped_storage().data_ptr() != arena.data_ptr():
                place, free = free[: tensor.nbytes], free[tensor.nbytes :]
                tensor.data = place.view(tensor.dtype).view(tensor.shape).copy_(tensor)
        return tables(geometry, weights, drafting)

    with (
        emulated_gpu(sms, batch_sizes),
        mock.patch.object(device, "build_sampler", build_sampler),
        mock.patch.object(launcher, "WeightTables", tables_of_aligned),
        mock.patch.object(placement, "why_unsupported", return_value=None),
    ):
        yield
