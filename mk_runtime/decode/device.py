"""The table of device functions (csrc/service/device.h) that the decode thread drives."""

import ctypes
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from mk_runtime.cache.pools import ByPool
from mk_runtime.errors import StartupError
from mk_runtime.jit import SOURCES, Library, build_library


@dataclass(frozen=True)
class DeviceLimits:
    """The thread lets nothing outside these reach the device."""

    columns: int
    vocabulary: int
    table_pages: int
    pool_pages: ByPool[int]
    """0 for a pool that no layer uses, whose tables are then ignored."""
    positions: int = 1
    """Of a row in a step. Above 1, the device drafts."""


class Device(Protocol):
    @property
    def address(self) -> int:
        """Of its `MkDevice`."""

    @property
    def limits(self) -> DeviceLimits: ...

    def current_stream(self) -> int: ...

    def close(self) -> None: ...


class Pools(Protocol):
    @property
    def tensors(self) -> ByPool[Tensor]: ...


class KernelBuffers(Protocol):
    """What the loop needs of a megakernel."""

    @property
    def forward_address(self) -> int: ...
    @property
    def max_columns(self) -> int: ...
    @property
    def max_positions(self) -> int: ...
    @property
    def pools(self) -> Pools: ...
    @property
    def tokens(self) -> Tensor: ...
    @property
    def positions(self) -> Tensor: ...
    @property
    def page_tables(self) -> Tensor: ...
    @property
    def logits(self) -> Tensor: ...


def build_sampler(vocabulary: int) -> Library:
    return build_library(SOURCES / "sampler" / "device.cu", {}, [f"-DMK_VOCABULARY={vocabulary}"])


class CudaDevice:
    """A plain step is a forward pass and one launch of the sampler."""

    def __init__(self, forward: KernelBuffers) -> None:
        self._forward = forward  # Keeps alive the memory that the table points at.
        self._gpu = forward.logits.device
        self.limits = _limits_of(forward)
        self._library = ctypes.CDLL(str(build_sampler(self.limits.vocabulary).path))
        self._library.mk_open_device.restype = ctypes.c_char_p
        self._library.mk_close_device.restype = None
        tensors = (forward.tokens, forward.positions, forward.page_tables, forward.logits)
        table = ctypes.c_void_p()
        error = self._library.mk_open_device(
            ctypes.c_void_p(forward.forward_address),
            *(ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors),
            *forward.page_tables.shape[1:],
            forward.max_positions,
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


def _limits_of(forward: KernelBuffers) -> DeviceLimits:
    vocabulary, table_pages = forward.logits.shape[1], forward.page_tables.shape[2]
    full, sliding = (pool.shape[2] if len(pool) else 0 for pool in forward.pools.tensors)
    pages = ByPool(full, sliding)
    return DeviceLimits(forward.max_columns, vocabulary, table_pages, pages, forward.max_positions)
