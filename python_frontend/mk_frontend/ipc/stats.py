"""Publishes the scheduler's load to `/v1/loads`, to Prometheus and to the log."""

import logging
import time
from collections.abc import Callable
from typing import Any

from sglang.srt.managers.load_snapshot import LoadSnapshot, create_load_snapshot_writer
from sglang.srt.runtime_context import get_observability
from sglang.srt.server_args import PortArgs

from mk_frontend.ipc.prometheus import Gauges
from mk_frontend.messages import SchedulerStats, ServerInfo

logger = logging.getLogger(__name__)

PUBLISH_EVERY = 0.5
THROUGHPUT_WINDOW = 1.0
LOG_EVERY = 10.0


class StatsPublisher:
    def __init__(
        self, ports: PortArgs, info: ServerInfo, stats: Callable[[], SchedulerStats]
    ) -> None:
        self._writer = create_load_snapshot_writer(ports, dp_size=1, dp_rank=0)
        self._info = info
        self._read_stats = stats
        self._published = self._window_start = time.monotonic()
        self._window_tokens = self._prompt_tokens = self._cached_tokens = 0
        self._throughput = 0.0
        self._gauges = Gauges() if get_observability().enable_metrics else None
        self._unlogged_tokens, self._unlogged_since = 0, self._published
        self._last_step = ""
        self._publish()

    def count_prompt(self, tokens: int, cached: int) -> None:
        self._prompt_tokens += tokens
        self._cached_tokens += cached

    def count_output(self, tokens: int) -> None:
        if not self._unlogged_tokens:
            self._unlogged_since = time.monotonic()
        self._unlogged_tokens += tokens
        self._window_tokens += tokens

    def publish_if_due(self) -> None:
        now = time.monotonic()
        if now - self._window_start >= THROUGHPUT_WINDOW:
            self._throughput = self._window_tokens / (now - self._window_start)
            self._window_start, self._window_tokens = now, 0
        if now - self._published >= PUBLISH_EVERY:
            self._published = now
            self._publish()

    def internal_state(self) -> dict[str, Any]:
        """The live part of `/server_info`."""
        stats = self._read_stats()
        usage = {
            str(batch): {"layers": layers, "experts": experts}
            for batch, (layers, experts) in stats.expert_usage.items()
        }
        drafts = {"avg_spec_accept_length": stats.accept_length} if stats.accept_length else {}
        core = self._snapshot(stats).to_dict({"core"})
        return {**core, "expert_usage": usage, "kv_pages": stats.pages} | drafts

    def _publish(self) -> None:
        stats = self._read_stats()
        snapshot = self._snapshot(stats)
        self._writer.write(snapshot)
        self._log_if_due(stats, snapshot)
        if self._gauges is not None:
            self._gauges.publish(snapshot, stats, self._info)

    def _log_if_due(self, stats: SchedulerStats, snapshot: LoadSnapshot) -> None:
        """Begins with SGLang's words and fields, which people's log parsers look for."""
        if stats.step_seconds is not None:
            self._last_step = f", step: {stats.step_seconds * 1000:.2f} ms"
        if stats.limit_share is not None:
            self._last_step += f", {stats.limit_share:.0%} of the memory limit"
        seconds = time.monotonic() - self._unlogged_since
        if self._unlogged_tokens and seconds >= LOG_EVERY:
            accepted = f", accept len: {stats.accept_length:.2f}" if stats.accept_length else ""
            if accepted and self._info.details.get("simulated_accept_length"):
                accepted += " (simulated)"
            logger.info(
                f"Decode batch, #running-req: {stats.running}, #token: {stats.used_tokens}, "
                f"token usage: {snapshot.token_usage:.2f}, "
                f"gen throughput (token/s): {self._unlogged_tokens / seconds:.2f}, "
                f"#queue-req: {stats.waiting}{accepted}{self._last_step}"
            )
            self._unlogged_tokens = 0

    def _snapshot(self, stats: SchedulerStats) -> LoadSnapshot:
        info = self._info
        return LoadSnapshot(
            timestamp=time.time(),
            num_running_reqs=stats.running,
            num_waiting_reqs=stats.waiting,
            num_waiting_uncached_tokens=stats.waiting_tokens,
            num_used_tokens=stats.used_tokens,
            num_total_tokens=stats.used_tokens + stats.waiting_tokens,
            num_active_tokens=stats.used_tokens + stats.waiting_tokens,
            max_total_num_tokens=info.kv_tokens,
            max_running_requests=info.max_running_requests,
            token_usage=stats.used_tokens / info.kv_tokens,
            gen_throughput=self._throughput,
            cache_hit_rate=self._cached_tokens / max(self._prompt_tokens, 1),
            total_prefill_uncached_tokens=self._prompt_tokens - self._cached_tokens,
        )
