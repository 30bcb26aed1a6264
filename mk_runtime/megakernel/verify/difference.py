"""Finds the first task at which the kernel and the reference interpreter disagree."""

from bisect import bisect_left
from dataclasses import fields, replace

import torch

from mk_runtime.megakernel.build import build_kernels
from mk_runtime.megakernel.kernel import Megakernel
from mk_runtime.megakernel.launcher import Launcher
from mk_runtime.megakernel.state import StepState
from mk_runtime.megakernel.tools.synthetic import only_experts
from mk_runtime.megakernel.verify.reference import ReferenceInterpreter
from mk_runtime.sizes import MAX_COLUMNS

_INPUTS = ("tokens", "positions", "page_tables")


def first_difference(kernel: Megakernel, columns: int, tolerance: float = 0.03) -> str | None:
    """Bisects over prefixes of the schedule, for the batch now in `kernel.state`."""
    kernel.launch(columns)
    # Near-ties flip experts, so hold both sides to the routing that the kernel just chose.
    allowed = only_experts(kernel.state.chosen_experts, kernel.geometry.expert_count)
    schedule = kernel.launcher(columns).schedule
    operands = replace(kernel.operands, allowed_experts=allowed)
    (library,) = build_kernels(kernel.geometry, [schedule.columns])

    def fresh_state() -> StepState:
        outputs = (field.name for field in fields(StepState) if field.name not in _INPUTS)
        state = replace(
            kernel.state, **{n: torch.zeros_like(getattr(kernel.state, n)) for n in outputs}
        )
        unused = torch.arange(MAX_COLUMNS, device=state.positions.device) >= columns
        return replace(state, positions=state.positions.masked_fill(unused, -1))

    def differing_buffer(tasks: int) -> str | None:
        prefix = replace(schedule, placed=schedule.placed[:tasks])
        actual, expected = fresh_state(), fresh_state()
        launcher = Launcher(library, prefix, replace(operands, state=actual))
        launcher.launch(columns)
        kernel.synchronize()
        ReferenceInterpreter(
            kernel.geometry,
            operands.weights,
            operands.pools,
            expected,
            allowed,
            journals=operands.journals,
        ).run(task for _, task in prefix.placed)
        for field in fields(StepState):
            got, wanted = getattr(actual, field.name), getattr(expected, field.name)
            if got.is_floating_point() and got.numel():
                error = (got.float() - wanted.float()).abs().max()
                if not error <= tolerance * wanted.abs().max():
                    return field.name
        return None

    total = len(schedule.placed)
    if differing_buffer(total) is None:
        return None
    tasks = bisect_left(range(total), True, key=lambda count: differing_buffer(count) is not None)
    sm, task = schedule.placed[tasks - 1]
    return f"{differing_buffer(tasks)} first differs after {task} on SM {sm}"
