"""The scheduler's stats, with its decode speed as a share of what memory bandwidth allows."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from mk_frontend.messages import SchedulerStats
from mk_runtime.cache.block_tables import PagedCache
from mk_runtime.cache.host_tier import HostTier
from mk_runtime.cache.hybrid import HybridCache
from mk_runtime.models.bandwidth import BANDWIDTH, step_bytes, uniform_distinct_experts
from mk_runtime.models.spec import ModelSpec
from mk_runtime.scheduler.loop import Scheduler

ExpertUsage = Mapping[int, tuple[int, int]]

# Bytes a second from the data sheets, by the name that the driver gives.
BANDWIDTHS = {"NVIDIA H100 80GB HBM3": BANDWIDTH, "NVIDIA H200": 4.8e12}


class StatsCollector:
    def __init__(
        self,
        scheduler: Scheduler,
        spec: ModelSpec,
        device_name: str,
        expert_usage: Callable[[], ExpertUsage] | None,
        cache: PagedCache,
        host: HostTier | None = None,
    ) -> None:
        """`expert_usage` is the megakernel's. Without one, no share of the limit is given."""
        self._scheduler = scheduler
        self._spec = spec
        self._cache = cache
        self._tiers = {"": cache} | ({"host_": host.cache} if host else {})
        self._bandwidth = BANDWIDTHS.get(device_name) if expert_usage else None
        self._read_usage = expert_usage or dict
        self._usage: ExpertUsage = {}

    def read(self) -> SchedulerStats:
        before = self._usage
        # After a kernel fault this fails too, but only the decoder can name the cause.
        with suppress(RuntimeError):
            self._usage = self._read_usage()
        stats = replace(self._scheduler.stats(), expert_usage=self._usage, pages=self._pages())
        if (run := self._scheduler.step_timer.take_longest()) is None:
            return stats
        step_seconds, share = run.seconds / run.steps, None
        if self._bandwidth and stats.accept_length is None:  # Drafts read experts of their own.
            experts = self._distinct_experts(len(run.contexts), before)
            kv_bytes = self._cache.groups[0].dtype.itemsize
            read = step_bytes(self._spec, run.contexts, experts, kv_bytes)
            share = read / self._bandwidth / step_seconds
        return replace(stats, step_seconds=step_seconds, limit_share=share)

    def _pages(self) -> dict[str, dict[str, int]]:
        pages = {"sliding": {"all": 0, "free": 0, "cached": 0}}  # Listed for every model.
        for tier, cache in self._tiers.items():
            counts = zip(cache.capacity, cache.unused(), cache.available(), strict=True)
            for group, (capacity, free, available) in zip(cache.groups, counts, strict=True):
                pages[tier + group.kind] = {
                    "all": capacity,
                    "free": free,
                    "cached": available - free,
                }
            if isinstance(cache, HybridCache):
                slots, free = cache.snapshots, cache.snapshots.unused()
                cached = slots.available() - free
                pages[f"{tier}state"] = {"all": slots.capacity, "free": free, "cached": cached}
        return pages

    def _distinct_experts(self, batch: int, before: ExpertUsage) -> float:
        layers, experts = self._usage.get(batch, (0, 0))
        old_layers, old_experts = before.get(batch, (0, 0))
        if layers > old_layers:
            return (experts - old_experts) / (layers - old_layers)
        return uniform_distinct_experts(self._spec, batch)
