"""Decodes on a C++ thread, so that the GPU never waits for Python."""

import weakref
from collections.abc import Sequence

from mk_runtime.cache.pools import ByPool
from mk_runtime.decode._service import DecodeThread
from mk_runtime.decode.device import CudaDevice, Device, KernelBuffers
from mk_runtime.decode.interface import Emitted, Row
from mk_runtime.sampling.params import Mask, Sampled


class DeviceDecoder:
    """A `Decoder` over any table of device functions. It takes ownership of the device."""

    def __init__(self, device: Device) -> None:
        limits = device.limits
        self._device = device
        self._thread = DecodeThread(
            device.address,
            limits.columns,
            limits.vocabulary,
            limits.table_pages,
            limits.pool_pages,
            limits.positions,
        )
        # Also runs at exit, since the thread must stop before the device's memory goes.
        self._shut_down = weakref.finalize(self, _shut_down, self._thread, device)

    @property
    def max_columns(self) -> int:
        return self._device.limits.columns

    def resume(self, rows: Sequence[Row]) -> None:
        self._thread.resume(rows, self._device.current_stream())

    def grant(self, row: int, pages: ByPool[Sequence[int]]) -> None:
        self._thread.grant(row, pages)

    def allow(self, row: int, mask: Mask) -> None:
        self._thread.allow(row, mask)

    def limit_draft(self, row: int, tokens: int) -> None:
        self._thread.limit_draft(row, tokens)

    def poll(self, timeout: float) -> Emitted:
        return [(token[0], Sampled(*token[1:])) for token in self._thread.poll(timeout)]

    def park(self) -> Emitted:
        return [(token[0], Sampled(*token[1:])) for token in self._thread.park()]

    def close(self) -> None:
        self._shut_down()


class ThreadedDecoder(DeviceDecoder):
    """The `Decoder` of the megakernel."""

    def __init__(self, megakernel: KernelBuffers) -> None:
        super().__init__(CudaDevice(megakernel))


def _shut_down(thread: DecodeThread, device: Device) -> None:
    thread.close()
    device.close()
