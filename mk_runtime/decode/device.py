"""The table of device functions (csrc/service/device.h) that the decode thread drives."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch

from mk_runtime.errors import StartupError
from mk_runtime.jit import SOURCES, Library, build_library
from mk_runtime.megakernel.kernel import Megakernel


class DeviceLimits(NamedTuple):
    """The thread lets nothing outside these reach the device."""

    columns: int
    vocabulary: int
    table_pages: int
    pool_pages: Sequence[int]
    """For each cache group."""
    positions: int = 1
    """Of a row in a step. Above 1, the device drafts."""


def build_sampler(vocabulary: int) -> Library:
    return build_library(SOURCES / "sampler" / "device.cu", {}, [f"-DMK_VOCABULARY={vocabulary}"])


class CudaDevice:
    """A plain step is a forward pass and one launch of the sampler."""

    def __init__(self, kernel: Megakernel) -> None:
        self._kernel = kernel  # Keeps alive the memory that the table points at.
        self._gpu = kernel.logits.device
        pages = [pool.shape[2] for pool in kernel.pools.tensors]
        sizes = kernel.logits.shape[1], kernel.page_tables.shape[2]
        self.limits = DeviceLimits(kernel.max_columns, *sizes, pages, kernel.max_positions)
        self._library = ctypes.CDLL(str(build_sampler(self.limits.vocabulary).path))
        self._library.mk_open_device.restype = ctypes.c_char_p
        self._library.mk_close_device.restype = None
        tensors = (kernel.tokens, kernel.positions, kernel.page_tables, kernel.logits)
        table = ctypes.c_void_p()
        error = self._library.mk_open_device(
            ctypes.c_void_p(kernel.forward_address),
            *(ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors),
            *kernel.page_tables.shape[1:],
            kernel.max_positions,
            self._gpu.index,
            ctypes.byref(table),
        )
        if table.value is None:
            raise StartupError(f"The sampler cannot start on this GPU: {error.decode()}.")
        self.address = table.value

    def current_stream(self) -> int:
        """Sharing PyTorch's stream puts decoding behind the prefill without a wait on the host."""
        return torch.cuda.current_stream(self._gpu).cuda_stream

    def close(self) -> None:
        self._library.mk_close_device(ctypes.c_void_p(self.address))
