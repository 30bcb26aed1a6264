"""Launches Triton kernels without Triton's dispatch, which would set the pace of a short chunk."""

from collections.abc import Hashable
from typing import Any, TypeAlias

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

Argument: TypeAlias = Tensor | TensorDescriptor | int | None

_compiled: dict[Hashable, tuple[Any, list[object]]] = {}


def launch(
    kernel: Any, grid: tuple[int, ...], *arguments: Argument, **constants: bool | int | float
) -> None:
    """The kernel must list each integer among `arguments` in its `do_not_specialize`."""
    key = (kernel.fn, *map(_specialisation, arguments), *constants.values())
    if known := _compiled.get(key):
        compiled, values = known
        compiled[(*grid, 1, 1)](*arguments, *values)
    elif compiled := kernel[grid](*arguments, **constants):  # None in Triton's interpreter
        _compiled[key] = compiled, [constants[name] for name in kernel.arg_names[len(arguments) :]]


def power_of_two(least: int) -> int:
    """Triton's own takes microseconds to call."""
    return 1 << (least - 1).bit_length()


def _specialisation(argument: Argument) -> Hashable:
    """What Triton builds into a kernel."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.data_ptr() % 16 == 0
    if isinstance(argument, TensorDescriptor):
        return argument.base.dtype, *argument.block_shape
    return argument is None
