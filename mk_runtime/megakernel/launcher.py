"""One schedule, loaded on the device and ready to launch."""

import ctypes
import weakref
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from mk_runtime.cache.pools import KvPools
from mk_runtime.errors import DeviceFault, StartupError
from mk_runtime.jit import Library
from mk_runtime.megakernel import layout
from mk_runtime.megakernel.drafting import Drafting
from mk_runtime.megakernel.geometry import Geometry
from mk_runtime.megakernel.journals import Journals
from mk_runtime.megakernel.state import StepState
from mk_runtime.megakernel.tables import WeightTables, pointer, task_table
from mk_runtime.megakernel.tasks import Schedule
from mk_runtime.models.weights import Weights

_CYCLES_A_SECOND = 2_000_000_000
_Launch = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, *[ctypes.c_int] * 2, ctypes.c_void_p)


class _Forward(ctypes.Structure):
    """`MkForward` of csrc/service/forward.h."""

    _fields_ = (
        ("context", ctypes.c_void_p),
        ("launch", _Launch),
        ("fault", ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p)),
    )


@dataclass(frozen=True)
class Operands:
    """What the launchers of one model share."""

    geometry: Geometry
    weights: Weights
    pools: KvPools
    state: StepState
    faults: Tensor
    """In pinned host memory, which stays readable after a trap."""
    allowed_experts: Tensor | None = None
    """Boolean `[layer, column, expert]`. Tests and benchmarks steer the routing with it."""
    timeout: float = 2.0
    """About how many seconds a wait on the device may take."""
    drafting: Drafting | None = None
    journals: Journals | None = None


def fault_records(sms: int) -> Tensor:
    size = sms * layout.FAULTS_PER_SM * ctypes.sizeof(layout.Fault)
    return torch.zeros(size, dtype=torch.uint8, pin_memory=True)


class Launcher:
    """Passes a batch that is too large for its schedule on to `wider`."""

    def __init__(
        self,
        library: Library,
        schedule: Schedule,
        operands: Operands,
        wider: "Launcher | None" = None,
        timeline: bool = False,
    ) -> None:
        self.schedule, self._operands, self._wider = schedule, operands, wider
        self._device = device = operands.state.logits.device
        self._tasks = task_table(schedule).to(device)
        self._weights = WeightTables(operands.geometry, operands.weights, operands.drafting)
        has_biases = operands.geometry.spec.has_biases
        self._biases = self._weights.biases().to(device) if has_biases else None
        self._layers = self._weights.layers(operands.pools).to(device)
        journals = operands.journals
        self._delta_nets = self._weights.delta_nets(journals).to(device) if journals else None
        frequencies = operands.geometry.rope.inverse_frequencies
        self._frequencies = torch.tensor(frequencies, dtype=torch.float32, device=device)
        self._counter_words = len(schedule.counters) * layout.COUNTER_STRIDE
        router_sums = schedule.columns * operands.geometry.router_sums
        bank_words = self._counter_words + 2 * router_sums
        self._banks = torch.zeros((2, bank_words), dtype=torch.int32, device=device)
        stamps = (schedule.sms, self._tasks.shape[1] + 1, len(layout.Event)) if timeline else (0,)
        self.stamps = torch.zeros(stamps, dtype=torch.int64, device=device)

        self._code = ctypes.CDLL(str(library.path))
        self._code.mk_error_text.restype = ctypes.c_char_p
        self._forward = ctypes.POINTER(_Forward)()
        error = self._code.mk_open(
            ctypes.byref(self._step()),
            device.index,
            schedule.sms,
            wider._forward if wider else None,
            ctypes.byref(self._forward),
        )
        if error:
            raise StartupError(f"The megakernel could not be loaded: {self._error_text(error)}.")
        weakref.finalize(self, self._code.mk_close, self._forward)

    @property
    def address(self) -> int:
        return ctypes.addressof(self._forward.contents)

    def launch(self, rows: int, positions: int = 1) -> None:
        """Queue a step on PyTorch's current stream."""
        forward = self._forward.contents
        stream = torch.cuda.current_stream(self._device).cuda_stream
        if error := forward.launch(forward.context, rows, positions, stream):
            raise DeviceFault(self.fault() or self._error_text(error))

    def fault(self) -> str | None:
        forward = self._forward.contents
        text = forward.fault(forward.context)
        return text.decode() if text else None

    def _error_text(self, error: int) -> str:
        return str(self._code.mk_error_text(error).decode())

    def _step(self) -> ctypes.Structure:
        operands = self._operands
        weights, state, pools = operands.weights, operands.state, operands.pools.tensors
        tensors = {field.name: getattr(state, field.name) for field in fields(state)} | {
            "tasks": self._tasks,
            "bank": self._banks[0],
            "next_bank": self._banks[1],
            "layers": self._layers,
            "delta_nets": self._delta_nets,
            "seats": operands.journals.seats if operands.journals else None,
            "biases": self._biases,
            "embedding": weights.embedding,
            "rope_frequencies": self._frequencies,
            "allowed_experts": operands.allowed_experts,
            "timeline": self.stamps,
            "faults": operands.faults,
        }
        return layout.Step(
            **{name: pointer(tensor) for name, tensor in tensors.items()},
            tasks_per_sm=self._tasks.shape[1],
            weights_base=self._weights.base,
            head=self._weights.matrix(self._weights.head),
            projection=self._weights.matrix(self._weights.projection),
            bank_words=self._banks.shape[1],
            router_sums_at=self._counter_words,
            pools=tuple((pointer(pool), pool.shape[:-1].numel()) for pool in pools),
            table_length=state.page_tables.shape[-1],
            timeout_ticks=int(operands.timeout * _CYCLES_A_SECOND / layout.TICK_CYCLES),
        )
