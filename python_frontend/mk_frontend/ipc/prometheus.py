"""The scheduler's Prometheus gauges. SGLang's HTTP process adds those of requests and latency."""

import math

from sglang.srt.managers.load_snapshot import LoadSnapshot
from sglang.srt.observability.metrics_collector import tokenizer_metric_labels

from mk_frontend.messages import SchedulerStats, ServerInfo

GAUGES = {
    "sglang:num_running_reqs": "Requests that are being prefilled or decoded.",
    "sglang:num_queue_reqs": "Requests that wait for their turn.",
    "sglang:num_used_tokens": "Tokens of KV that open requests hold.",
    "sglang:token_usage": "The share of the KV pool that open requests hold.",
    "sglang:gen_throughput": "Output tokens a second.",
    "sglang:cache_hit_rate": "The share of all prompt tokens that came from the prefix cache.",
    "sglang:max_total_num_tokens": "The capacity of the KV pool.",
    "sglang:context_len": "The most tokens in a request.",
    "sglang:page_size": "Tokens in a page of KV.",
    "sglang:hicache_host_used_tokens": "Tokens of KV that the cache in host memory holds.",
    "sglang:hicache_host_total_tokens": "The capacity of the cache in host memory.",
    "sglang:spec_accept_length": "Tokens that a step gives a request; NaN without drafts.",
    "mk:host_cache_hit_rate": "The share of all prompt tokens that came from host memory.",
    "mk:decode_step_seconds": "The time of a decode step; NaN while nothing decodes.",
    "mk:memory_limit_share": "Decode speed over what memory bandwidth allows; NaN if unknown.",
}


class Gauges:
    def __init__(self) -> None:
        # Its import decides whether values are shared between processes, so it has to come late.
        from prometheus_client import Gauge

        labels = dict.fromkeys(["tp_rank", "pp_rank", "moe_ep_rank"], 0) | tokenizer_metric_labels()
        self._gauges = {
            name: Gauge(name, meaning, labels, multiprocess_mode="mostrecent").labels(**labels)
            for name, meaning in GAUGES.items()
        }

    def publish(self, snapshot: LoadSnapshot, stats: SchedulerStats, info: ServerInfo) -> None:
        host = stats.pages.get("host_full", {"all": 0, "free": 0})
        values = {
            "sglang:num_running_reqs": stats.running,
            "sglang:num_queue_reqs": stats.waiting,
            "sglang:num_used_tokens": stats.used_tokens,
            "sglang:token_usage": snapshot.token_usage,
            "sglang:gen_throughput": snapshot.gen_throughput,
            "sglang:cache_hit_rate": snapshot.cache_hit_rate,
            "sglang:max_total_num_tokens": info.kv_tokens,
            "sglang:context_len": info.max_context,
            "sglang:page_size": info.page_size,
            "sglang:hicache_host_used_tokens": (host["all"] - host["free"]) * info.page_size,
            "sglang:hicache_host_total_tokens": host["all"] * info.page_size,
            "sglang:spec_accept_length": stats.accept_length or math.nan,
            "mk:host_cache_hit_rate": stats.host_hit_rate,
            "mk:decode_step_seconds": stats.step_seconds or math.nan,
            "mk:memory_limit_share": stats.limit_share or math.nan,
        }
        for name, gauge in self._gauges.items():
            gauge.set(values[name])
