"""The table of device functions (csrc/service/device.h) that the decode thread drives."""

import ctypes
from collections.abc import Sequence
from ctypes import c_void_p
from typing import NamedTuple

import torch

from mk_runtime.cache.groups import FULL
from mk_runtime.errors import StartupError
from mk_runtime.jit import SOURCES, Library, build_library
from mk_runtime.megakernel.kernel import Megakernel
from mk_runtime.megakernel.tables import pointer


class DeviceLimits(NamedTuple):
    """The thread lets nothing outside these reach the device."""

    columns: int
    vocabulary: int
    table_pages: int
    pool_pages: Sequence[int]
    """For each cache group."""
    positions: int = 1
    """Of a row in a step. Above 1, the device drafts."""
    has_draft_model: bool = False


class _HiddenStates(ctypes.Structure):
    """`MkHiddenStates` of csrc/sampler/draft_inputs.cuh."""

    _fields_ = (("normed", c_void_p), ("squares", c_void_p), ("norm_eps", ctypes.c_float))


class _DraftModel(ctypes.Structure):
    """`MkDraftModel` of the same file."""

    _fields_ = (
        *((name, c_void_p) for name in ("forward", "tokens", "positions", "inputs", "logits")),
        *((name, _HiddenStates) for name in ("own", "target")),
        *((name, c_void_p) for name in ("embedding", "input_norms", "last_hidden", "page_table")),
        *((name, ctypes.c_int) for name in ("table_pages", "hidden_pairs", "squares_stride")),
        ("simulated_hundredths", ctypes.c_int),
    )


def _bind(drafter: Megakernel, target: Megakernel, simulated_length: float | None) -> _DraftModel:
    def hidden_states(kernel: Megakernel) -> _HiddenStates:
        state = kernel.state
        return _HiddenStates(
            pointer(state.normed), pointer(state.squares), kernel.geometry.spec.norm_eps
        )

    assert drafter.operands.drafting
    return _DraftModel(
        forward=drafter.forward_address,
        tokens=pointer(drafter.tokens),
        positions=pointer(drafter.positions),
        inputs=pointer(drafter.state.inputs),
        logits=pointer(drafter.logits),
        own=hidden_states(drafter),
        target=hidden_states(target),
        embedding=pointer(target.operands.weights.embedding),
        input_norms=pointer(drafter.operands.drafting.input_norms),
        last_hidden=pointer(drafter.pools.last_hidden),
        page_table=pointer(target.page_tables[FULL]),
        table_pages=target.page_tables.shape[2],
        hidden_pairs=target.geometry.spec.hidden_size // 2,
        squares_stride=target.geometry.squares_stride,
        simulated_hundredths=round(100 * (simulated_length or 0)),
    )


def build_sampler(vocabulary: int) -> Library:
    return build_library(SOURCES / "sampler" / "device.cu", {}, [f"-DMK_VOCABULARY={vocabulary}"])


class CudaDevice:
    """A plain step is a forward pass and one launch of the sampler."""

    def __init__(
        self,
        kernel: Megakernel,
        drafter: Megakernel | None = None,
        simulated_length: float | None = None,
    ) -> None:
        self._kernels = kernel, drafter  # Keeps alive the memory that the table points at.
        self._gpu = kernel.logits.device
        pages = [pool.shape[2] for pool in kernel.pools.tensors]
        sizes = kernel.logits.shape[1], kernel.page_tables.shape[2]
        self.limits = DeviceLimits(
            kernel.max_columns, *sizes, pages, kernel.max_positions, drafter is not None
        )
        self._library = ctypes.CDLL(str(build_sampler(self.limits.vocabulary).path))
        self._library.mk_open_device.restype = ctypes.c_char_p
        self._library.mk_close_device.restype = None
        tensors = (kernel.tokens, kernel.positions, kernel.page_tables, kernel.logits)
        table = c_void_p()
        error = self._library.mk_open_device(
            c_void_p(kernel.forward_address),
            *(c_void_p(tensor.data_ptr()) for tensor in tensors),
            *kernel.page_tables.shape[1:],
            kernel.max_positions,
            self._gpu.index,
            ctypes.byref(_bind(drafter, kernel, simulated_length)) if drafter else None,
            ctypes.byref(table),
        )
        if table.value is None:
            raise StartupError(f"The sampler cannot start on this GPU: {error.decode()}.")
        self.address = table.value

    def current_stream(self) -> int:
        """Sharing PyTorch's stream puts decoding behind the prefill without a wait on the host."""
        return torch.cuda.current_stream(self._gpu).cuda_stream

    def close(self) -> None:
        self._library.mk_close_device(c_void_p(self.address))
