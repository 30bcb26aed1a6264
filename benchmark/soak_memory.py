"""Samples the memory of a server on this host, and says whether it is flat."""

import contextlib
import itertools
import statistics
from collections import defaultdict
from typing import Any

import psutil

from benchmark.agent_client import BenchmarkError
from benchmark.conversations import Json

MIB = 2**20
TITLES = {
    "sglang::scheduler": "scheduler",
    "sglang::detokenizer": "detokenizer",
    "mk_runtime::sandbox": "grammar compiler",
}


class MemoryLog:
    def __init__(self, pid: int, gpu: int | None) -> None:
        """`gpu` is in the numbering of nvidia-smi."""
        self.samples: dict[str, list[int]] = defaultdict(list)
        self._processes = server_processes(pid)
        self._gpu = None if gpu is None else _Gpu(gpu)

    def sample(self) -> None:
        for name, process in self._processes.items():
            try:
                self.samples[name].append(process.memory_info().rss)
            except psutil.NoSuchProcess:
                raise BenchmarkError(f"The {name} has ended.") from None
        if self._gpu is not None:
            self.samples["GPU"].append(self._gpu.used_bytes())

    def thirds(self) -> Json:
        return {name: thirds(samples) for name, samples in self.samples.items()}


def thirds(samples: list[int]) -> list[int]:
    """The median of each third of the run, in MiB. Caches and allocators fill in the first."""
    edges = [len(samples) * third // 3 for third in range(4)]
    parts = (samples[start : max(end, start + 1)] for start, end in itertools.pairwise(edges))
    return [round(statistics.median(part) / MIB) for part in parts]


def server_processes(pid: int) -> dict[str, psutil.Process]:
    found: dict[str, psutil.Process] = {}
    with contextlib.suppress(psutil.NoSuchProcess):
        found["HTTP server"] = server = psutil.Process(pid)
        # Parents come first, so the sandbox is found before its jobs, which have its title.
        for child in server.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if name := TITLES.get(" ".join(child.cmdline()).strip()):
                    found.setdefault(name, child)
    if "scheduler" not in found:
        raise BenchmarkError("The server's processes are not here: run this on its host.")
    return found


class _Gpu:
    """The whole device, since in a container the driver knows a process by another id."""

    def __init__(self, index: int) -> None:
        import pynvml

        self._nvml: Any = pynvml
        try:
            pynvml.nvmlInit()
            self._device = pynvml.nvmlDeviceGetHandleByIndex(index)
        except pynvml.NVMLError as error:
            raise BenchmarkError(f"Cannot read the memory of --gpu {index}: {error}.") from None

    def used_bytes(self) -> int:
        return int(self._nvml.nvmlDeviceGetMemoryInfo(self._device).used)
