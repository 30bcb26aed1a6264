"""KV pages in host memory, and the threads that copy pages between there and the device.

The megakernel holds every SM, so only the copy engines can work beside it: there is no copy kernel.
"""

import logging
import mmap
import threading
import weakref
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mk_runtime.cache.groups import FULL
from mk_runtime.cache.pools import KvPools
from mk_runtime.errors import DeviceFault

log = logging.getLogger(__name__)

SLAB_BYTES = 128 << 20
"""Memory is pinned a slab at a time, since other CUDA calls wait while the driver pins."""
LONGEST_COPY_BYTES = 16 << 20
"""A decode step's small uploads may have to wait for one copy to end."""

PagePairs = Sequence[Sequence[tuple[int, int]]]
"""For each cache group: pages on the device, each with its page on the host."""


class Copy(NamedTuple):
    halfway: threading.Event
    """Set once the layers before `middle_layer` have been copied, or the copy has failed."""
    whole: Future[None]


class HostPools:
    """Pinning takes most of a second a gigabyte, so the pools grow in the background."""

    def __init__(self, pools: KvPools, capacity: Sequence[int]) -> None:
        self.capacity = capacity
        self.usable = [0] * len(capacity)
        """How many pages of each group exist so far. They are numbered from 1."""
        self._pools, self._device = pools, pools.tensors[0].device
        self._page_bytes = pools.unit_bytes
        self._slab_pages = [max(1, SLAB_BYTES // max(1, each)) for each in self._page_bytes]
        self._tensors = [[pool] for pool in pools.tensors]
        """For each group, those in which a page has a part. Pages are the third axis."""
        self._early_layers = [bisect_left(g.layers, pools.middle_layer) for g in pools.groups]
        if pools.last_hidden is not None:
            self._tensors[FULL].append(pools.last_hidden[None, None])
        if pools.states:  # Its slots are copied as the pages of one more group.
            self._tensors.append([pools.states.tensor])
            self._early_layers.append(len(pools.states.tensor))
        self._slabs: list[list[list[Tensor]]] = [[] for _ in capacity]
        self._closed = False
        # One for each direction, so that a request that comes back never waits for one that leaves.
        self._copiers = [ThreadPoolExecutor(1, "kv-copy", self._start_thread) for _ in range(2)]
        self._pinner = threading.Thread(target=self._grow, name="kv-pinning", daemon=True)
        if self._device.type == "cuda":
            self._pinner.start()
        else:
            self._grow()

    def copy(self, pairs: PagePairs, to_host: bool) -> Copy:
        """Nothing queued on the device may still write to these pages."""
        halfway = threading.Event()
        whole = self._copiers[to_host].submit(self._copy, pairs, to_host, halfway)
        whole.add_done_callback(lambda _: halfway.set())
        return Copy(halfway, whole)

    def close(self) -> None:
        self._closed = True
        for copier in self._copiers:
            copier.shutdown(cancel_futures=True)
        if self._pinner.is_alive():
            self._pinner.join()

    def _start_thread(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_stream(torch.cuda.Stream(self._device))

    def _grow(self) -> None:
        """The groups grow in step, so that whatever has been pinned is of use."""
        self._start_thread()
        while self.usable != list(self.capacity) and not self._closed:
            group = min(range(len(self.usable)), key=lambda i: self.usable[i] / self.capacity[i])
            pages = min(self._slab_pages[group], self.capacity[group] - self.usable[group])
            try:
                self._slabs[group].append([self._new_slab(t, pages) for t in self._tensors[group]])
            except OSError as error:
                message = "The host cache stays at %.0f%% of its size, since pinning failed: %s."
                log.warning(message, 100 * self.usable[group] / self.capacity[group], error)
                return
            self.usable[group] += pages

    def _new_slab(self, pool: Tensor, pages: int) -> Tensor:
        """In the layout of the device's pool, so that consecutive pages take one copy."""
        shape = torch.Size((*pool.shape[:2], pages, *pool.shape[3:]))
        if not (size := shape.numel() * pool.itemsize):
            return torch.empty(shape, dtype=pool.dtype)
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        slab = torch.frombuffer(memory, dtype=torch.uint8)
        if pool.is_cuda:
            _pin(memory, slab)
        return slab.view(pool.dtype).view(shape)

    def _copy(self, pairs: PagePairs, to_host: bool, halfway: threading.Event) -> None:
        """Both halves are queued first, so that a prefill need not share the GIL with that."""
        first_half = self._queue(pairs, to_host, late=False)
        second_half = self._queue(pairs, to_host, late=True)
        first_half.synchronize()
        halfway.set()
        second_half.synchronize()

    def _queue(self, pairs: PagePairs, to_host: bool, late: bool) -> Any:
        """Returns an event that follows the copies."""
        for group, tensors in enumerate(self._tensors):
            slab_pages, page_bytes = self._slab_pages[group], self._page_bytes[group]
            early = self._early_layers[group]
            layers = slice(early, None) if late else slice(early)
            longest = LONGEST_COPY_BYTES // max(1, page_bytes)
            for page, host_page, count in _runs(pairs[group], slab_pages, longest):
                slab, first = divmod(host_page - 1, slab_pages)
                for pool, on_host in zip(tensors, self._slabs[group][slab], strict=True):
                    there = on_host[layers, :, first : first + count]
                    here = pool[layers, :, page : page + count]
                    _copy_pages(*((there, here) if to_host else (here, there)))
        queued = torch.get_device_module(self._device).Event()
        queued.record()
        return queued


def _runs(
    pairs: Iterable[tuple[int, int]], slab_pages: int, longest: int
) -> Iterator[tuple[int, int, int]]:
    """Pages that are consecutive on both sides: the first of each side, and how many."""
    first = first_host = count = 0
    for page, host_page in pairs:
        follows = (page, host_page) == (first + count, first_host + count)
        if not (follows and count < longest and (host_page - 1) % slab_pages):
            if count:
                yield first, first_host, count
            first, first_host, count = page, host_page, 0
        count += 1
    if count:
        yield first, first_host, count


def _pin(memory: mmap.mmap, slab: Tensor) -> None:
    from cuda.bindings import runtime as cuda

    memory.madvise(mmap.MADV_DONTFORK)
    memory.madvise(mmap.MADV_HUGEPAGE)
    slab[:: mmap.PAGESIZE] = 0  # Page faults are the slow part, and here they block nobody.
    if status := cuda.cudaHostRegister(slab.data_ptr(), slab.nbytes, 0)[0]:
        cuda.cudaGetLastError()
        raise OSError(status.name)
    # CUDA does not notice an unmapping, and would refuse to pin the next memory at this address.
    weakref.finalize(memory, cuda.cudaHostUnregister, slab.data_ptr()).atexit = False


def _copy_pages(target: Tensor, source: Tensor) -> None:
    """PyTorch would copy strided memory through a kernel."""
    if not (target.is_cuda or source.is_cuda) or not target.numel():
        target.copy_(source)
        return
    from cuda.bindings import runtime as cuda

    places = (
        n for side in (target, source) for n in (side.data_ptr(), side.stride(1) * side.itemsize)
    )
    width, rows = source.shape[2:].numel() * source.itemsize, source.shape[:2].numel()
    kind, stream = cuda.cudaMemcpyKind.cudaMemcpyDefault, torch.cuda.current_stream().cuda_stream
    if status := cuda.cudaMemcpy2DAsync(*places, width, rows, kind, stream)[0]:
        raise DeviceFault(f"Copying KV between the GPU and the host failed ({status.name}).")
