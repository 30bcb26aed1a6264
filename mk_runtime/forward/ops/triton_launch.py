"""Launches Triton kernels without Triton's dispatch, which would set the pace of a short chunk."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

Argument: TypeAlias = Tensor | TensorDescriptor | int | None

_compiled: dict[Hashable, tuple[Any, int, Sequence[object]]] = {}
_NO_HOOKS = None, None, None


def launch(
    kernel: Any, grid: tuple[int, ...], *arguments: Argument, **constants: bool | int | float
) -> None:
    """The kernel must list each integer among `arguments` in its `do_not_specialize`."""
    # The key has what Triton builds into a kernel. Given a tensor and not its address, Triton's
    # launcher would ask the driver about it.
    key: list[Hashable] = [kernel.fn, *constants.values()]
    passed: list[Argument] = []
    for each in arguments:
        if isinstance(each, Tensor):
            passed.append(address := each.data_ptr())
            key += each.dtype, address % 16 == 0
        else:
            passed.append(each)
            key.append(_specialisation(each))
    if known := _compiled.get(tuple(key)):
        compiled, device, values = known
        where = *(*grid, 1, 1)[:3], torch._C._cuda_getCurrentRawStream(device)
        compiled.run(
            *where, compiled.function, compiled.packed_metadata, *_NO_HOOKS, *passed, *values
        )
    elif compiled := kernel[grid](*arguments, **constants):  # None in Triton's interpreter
        values = [constants[name] for name in kernel.arg_names[len(arguments) :]]
        _compiled[tuple(key)] = compiled, torch.cuda.current_device(), values


def power_of_two(least: int) -> int:
    """Triton's own takes microseconds to call."""
    return 1 << (least - 1).bit_length()


def _specialisation(argument: TensorDescriptor | int | None) -> Hashable:
    if isinstance(argument, TensorDescriptor):
        return argument.base.dtype, *argument.block_shape
    return argument is None
