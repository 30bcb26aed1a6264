"""Decodes on a C++ thread, so that the GPU never waits for Python."""

import weakref
from collections.abc import Sequence

from mk_runtime.cache.pools import PageTables
from mk_runtime.decode._service import DecodeThread
from mk_runtime.decode.device import CudaDevice
from mk_runtime.decode.interface import Emitted, Row
from mk_runtime.megakernel.journals import Journals
from mk_runtime.sampling.params import Mask, Sampled


class ThreadedDecoder:
    """The `Decoder` of the megakernel. It takes ownership of the device."""

    def __init__(self, device: CudaDevice, journals: Journals | None = None) -> None:
        """A kernel with recurrent layers needs its `journals`."""
        self._device, self._journals = device, journals
        self._thread = DecodeThread(device.address, *device.limits)
        # Also runs at exit, since the thread must stop before the device's memory goes.
        self._shut_down = weakref.finalize(self, _shut_down, self._thread, device)

    @property
    def max_columns(self) -> int:
        return self._device.limits.columns

    def resume(self, rows: Sequence[Row]) -> None:
        if self._journals:
            self._journals.seat([row.state for row in rows], [row.position for row in rows])
        self._thread.resume(rows, self._device.current_stream())

    def grant(self, row: int, pages: PageTables) -> None:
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


def _shut_down(thread: DecodeThread, device: CudaDevice) -> None:
    thread.close()
    device.close()
