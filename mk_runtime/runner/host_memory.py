"""How many pages of each cache group are kept in host memory."""

import logging
from collections.abc import Sequence

import torch

from mk_frontend.options import Options
from mk_frontend.supervisor.run_folder import PREFIX, SHARED_MEMORY
from mk_runtime.models.loader.memory import free_bytes

log = logging.getLogger(__name__)

DEFAULT_RATIO = 2.0
DEFAULT_SHARE_OF_FREE = 0.5
# Pinned memory cannot be swapped out, so even a flag leaves the host some.
LARGEST_SHARE_OF_FREE = 0.9


def size_host_pools(
    options: Options, unit_bytes: Sequence[int], capacity: Sequence[int], on_gpu: bool
) -> tuple[int, ...] | None:
    """In the proportions of the device's `capacity`. None if there is to be no host tier."""
    is_sized = bool(options.hicache_size or options.hicache_ratio)
    is_wanted = on_gpu or options.enable_hierarchical_cache or is_sized
    if not is_wanted or options.disable_hierarchical_cache or options.disable_radix_cache:
        return None
    device_bytes = sum(n * size for size, n in zip(unit_bytes, capacity, strict=True))
    wanted = options.hicache_size * 1e9 or (options.hicache_ratio or DEFAULT_RATIO) * device_bytes
    free = free_bytes(torch.device("cpu"))
    # Replicas that start together all see the same free memory.
    room = LARGEST_SHARE_OF_FREE * free if is_sized else DEFAULT_SHARE_OF_FREE * free / _servers()
    if is_sized and wanted > room:
        log.warning("Free memory lowers the host cache to %.1f GB.", room / 1e9)
    pages = tuple(int(count * min(wanted, room) / device_bytes) for count in capacity)
    if not all(pages):
        log.warning("There is no host cache, since %d bytes are too few.", min(wanted, room))
        return None
    return pages


def _servers() -> int:
    """Those that run on this host, each of which has a folder."""
    return max(1, len(list(SHARED_MEMORY.glob(f"{PREFIX}*"))))
