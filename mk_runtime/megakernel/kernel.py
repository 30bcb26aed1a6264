"""The megakernel of one model, with a schedule for every batch size."""

from dataclasses import replace

import torch
from torch import Tensor

from mk_runtime.cache.pools import KvPools
from mk_runtime.errors import DeviceFault
from mk_runtime.megakernel.build import build_kernels
from mk_runtime.megakernel.drafting import Drafting
from mk_runtime.megakernel.journals import Journals
from mk_runtime.megakernel.launcher import Launcher, Operands, fault_records
from mk_runtime.megakernel.schedule import BATCH_SIZES, build_schedule
from mk_runtime.megakernel.state import StepState
from mk_runtime.megakernel.support import device_geometry
from mk_runtime.models.spec import ModelSpec
from mk_runtime.models.weights import Weights
from mk_runtime.sizes import MAX_COLUMNS


class Megakernel:
    """A step reads `tokens`, `positions` and `page_tables`, appends KV and writes `logits`."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        pools: KvPools,
        max_context: int,
        max_columns: int = MAX_COLUMNS,
        *,
        max_positions: int = 1,
        allowed_experts: Tensor | None = None,
        timeout: float = Operands.timeout,
        timeline: bool = False,
        drafting: Drafting | None = None,
        page_tables: Tensor | None = None,
    ) -> None:
        """A draft model has `drafting`, and shares its target's `page_tables`."""
        if not 1 <= max_columns <= MAX_COLUMNS:
            raise ValueError(f"A batch has 1 to {MAX_COLUMNS} columns, not {max_columns}.")
        device = weights.embedding.device
        fp8_kv = pools.groups[0].is_fp8
        self.geometry = geometry = replace(
            device_geometry(spec, device),
            positions=max_positions,
            fp8_kv=fp8_kv,
            is_drafter=drafting is not None,
        )
        self.pools, self.max_columns, self.max_positions = pools, max_columns, max_positions
        state = StepState.allocate(geometry, max_context, torch.bfloat16, device)
        if page_tables is not None:
            state = replace(state, page_tables=page_tables)
        self.state = state
        self.tokens, self.positions = state.tokens, state.positions
        self.page_tables, self.logits = state.page_tables, state.logits
        self.journals = Journals(pools.states, max_columns, max_positions) if pools.states else None
        """With recurrent layers, a batch must be seated here before its first step."""
        faults = fault_records(geometry.sms)
        self.operands = Operands(
            geometry,
            weights,
            pools,
            state,
            faults,
            allowed_experts,
            timeout,
            drafting,
            self.journals,
        )

        widest = next(size for size in BATCH_SIZES if size >= max_columns)
        sizes = [size for size in BATCH_SIZES if size <= widest]
        libraries = build_kernels(geometry, sizes, timeline)
        self._launchers: list[Launcher] = []
        for size, library in reversed([*zip(sizes, libraries, strict=True)]):
            wider = self._launchers[0] if self._launchers else None
            schedule = build_schedule(geometry, size)
            launcher = Launcher(library, schedule, self.operands, wider, timeline)
            self._launchers.insert(0, launcher)
        self._copy_stream = torch.cuda.Stream(device)

    @property
    def forward_address(self) -> int:
        """The `MkForward` that the decode thread launches."""
        return self._launchers[0].address

    def launcher(self, columns: int) -> Launcher:
        return next(each for each in self._launchers if each.schedule.columns >= columns)

    def launch(self, rows: int, positions: int = 1) -> None:
        """Queue a step on PyTorch's current stream. csrc/service/forward.h lays out its columns."""
        self._launchers[0].launch(rows, positions)

    def synchronize(self) -> None:
        try:
            torch.cuda.synchronize(self.logits.device)
        except RuntimeError as error:
            raise DeviceFault(self._launchers[0].fault() or str(error)) from error

    def expert_usage(self) -> dict[int, tuple[int, int]]:
        """For each number of live rows so far: the expert layers run, and the experts they read.

        It does not wait for queued steps.
        """
        with torch.cuda.stream(self._copy_stream):
            usage = self.state.expert_usage.tolist()
        return {rows: (layers, experts) for rows, (layers, experts) in enumerate(usage) if layers}
