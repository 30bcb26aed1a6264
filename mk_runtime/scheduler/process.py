"""The scheduler process: loads the model, warms up, reports ready and serves."""

import gc
import logging
import time
from contextlib import ExitStack, closing

import torch

from mk_frontend.messages import Abort, Continue, Generate, Link, Pause, ServerInfo
from mk_frontend.options import Options
from mk_runtime.cache.block_tables import PagedCache
from mk_runtime.cache.groups import FULL, SLIDING
from mk_runtime.cache.host_pools import HostPools
from mk_runtime.cache.host_tier import HostTier
from mk_runtime.cache.hybrid import HybridCache
from mk_runtime.decode.interface import Decoder
from mk_runtime.errors import DeviceFault, StartupError
from mk_runtime.runner.cycle_timing import CycleTimer
from mk_runtime.runner.memory_plan import BatchLimits
from mk_runtime.runner.model_runner import ModelRunner
from mk_runtime.scheduler.loop import Scheduler, Send
from mk_runtime.scheduler.prefill import Prefiller
from mk_runtime.scheduler.prefill_budget import PrefillCost, PrefillPacer
from mk_runtime.scheduler.stats import StatsCollector
from mk_runtime.scheduler.warm_up import warm_up
from mk_runtime.sizes import PAGE_TOKENS
from mk_runtime.speculative.lengths import DraftPolicy
from mk_runtime.speculative.model_policy import ModelPolicy

log = logging.getLogger(__name__)

IDLE_SECONDS = 0.25


def run(options: Options, link: Link) -> None:
    """Ends only by raising: StartupError, DeviceFault, or the link's SystemExit."""
    with ExitStack() as resources:
        try:
            scheduler, info, stats = _start(options, link, resources)
        except torch.OutOfMemoryError as error:
            raise StartupError(
                "The GPU ran out of memory during start-up, so lower --mem-fraction-static, "
                "--max-total-tokens or --chunked-prefill-size."
            ) from error
        # A full collection would otherwise walk every imported module between two tokens.
        gc.collect()
        gc.freeze()
        link.ready(info, stats.read)
        serve(scheduler, link)


def serve(scheduler: Scheduler, link: Link) -> None:
    try:
        while True:
            for message in link.receive(IDLE_SECONDS if scheduler.idle else 0):
                if isinstance(message, Generate):
                    scheduler.submit(message)
                elif isinstance(message, Abort):
                    scheduler.abort(message.id)
                elif isinstance(message, Pause):
                    scheduler.pause(message.retract)
                elif isinstance(message, Continue):
                    scheduler.unpause()
                else:
                    link.flushed(scheduler.flush_cache())
            scheduler.step()
    except DeviceFault as fault:
        log.critical("Decoding failed on the GPU, so the server stops: %s", fault)
        scheduler.fail_all(f"The server is stopping, because decoding failed on the GPU: {fault}")
        raise


def _start(
    options: Options, link: Link, resources: ExitStack
) -> tuple[Scheduler, ServerInfo, StatsCollector]:
    runner = ModelRunner(options)
    options, spec, placement, limits = runner.options, runner.spec, runner.placement, runner.limits
    groups, states, reuse = (
        runner.pools.groups,
        runner.pools.states,
        not options.disable_radix_cache,
    )
    if states:
        cache: PagedCache = HybridCache(groups, runner.capacity, reuse, states)
    else:
        cache = PagedCache(groups, runner.capacity, reuse)
    if (context := min(limits.context, cache.longest_sequence)) < limits.context:
        log.warning("The KV pools limit a request to %d tokens, of %d.", context, limits.context)
    host = None
    if runner.host_capacity:
        host_pools = resources.enter_context(closing(HostPools(runner.pools, runner.host_capacity)))
        host = HostTier(cache, host_pools)
    decoder = resources.enter_context(closing(runner.start_decoder(context)))

    note = " The first start compiles attention kernels for minutes." if placement.on_gpu else ""
    log.info("Warming up prefill and decode.%s", note)
    runner.warm_up(context, check_kernel=not options.skip_kernel_check)
    pacer = PrefillPacer(PrefillCost(spec), limits.chunk_tokens, time.monotonic)
    prefiller = Prefiller(runner.forward, runner.pools, runner.draft_model)
    drafts = _draft_policy(options, decoder, runner, context)

    def scheduler(send: Send) -> Scheduler:
        parts = cache, prefiller, decoder, pacer
        return Scheduler(*parts, context, send, link.text, limits.rows, drafts, host)

    # A CPU has no kernels to load, and would spend seconds on a whole chunk.
    warm_up(scheduler, spec.vocab_size, limits if placement.on_gpu else BatchLimits(context, 2, 16))
    info = ServerInfo(
        decode_backend=placement.backend,
        device=placement.device.type,
        dtype=str(placement.dtype).removeprefix("torch."),
        vocab_size=spec.vocab_size,
        max_context=context,
        kv_tokens=runner.capacity[FULL] * PAGE_TOKENS,
        page_size=PAGE_TOKENS,
        max_running_requests=limits.rows,
        chunked_prefill_size=limits.chunk_tokens,
        details={
            "device_name": placement.device_name,
            "quantization": "fp8" if spec.quantization else None,
            "sliding_kv_tokens": sum(cache.capacity[SLIDING:]) * PAGE_TOKENS,
            "host_kv_tokens": runner.host_capacity[FULL] * PAGE_TOKENS
            if runner.host_capacity
            else 0,
            "max_mamba_cache_size": runner.capacity[-1] if states else None,
            "kv_cache_dtype": options.kv_cache_dtype or "auto",
            "speculative_num_draft_tokens": limits.positions if drafts else None,
            "speculative_algorithm": options.speculative_algorithm,
            "simulated_accept_length": options.simulate_accept_length,
            "simulated_expert_pool": options.simulate_expert_pool,
        },
    )
    serving = scheduler(link.send)
    expert_usage = runner.megakernel.expert_usage if runner.megakernel else None
    stats = StatsCollector(serving, spec, placement.device_name, expert_usage, cache, host)
    return serving, info, stats


def _draft_policy(
    options: Options, decoder: Decoder, runner: ModelRunner, context: int
) -> DraftPolicy | None:
    if (positions := runner.limits.positions) == 1:
        return None
    seconds = runner.time_steps(decoder)
    costs = ", ".join(f"{columns}: {each * 1e3:.1f}" for columns, each in seconds.items())
    log.info("Drafting by prompt lookup. Milliseconds a step, by its positions: %s.", costs)
    fixed = options.speculative_fixed_length or bool(options.simulate_accept_length)
    if not runner.draft_model:
        return DraftPolicy(positions, seconds, fixed)
    longest, steps = (32_768, 12) if runner.placement.on_gpu else (1024, 3)
    vocab_size = runner.spec.vocab_size
    timer = CycleTimer(decoder, runner.capacity, vocab_size, min(context, longest), steps)
    cycle = timer.costs(positions, seconds)
    message = "Drafting up to %d tokens with the draft model too. A pass of it takes %.2f ms."
    log.info(message, positions - 1, cycle.pass_seconds * 1e3)
    if simulated := options.simulate_accept_length:
        log.warning("Acceptance is simulated, at %g tokens a step.", simulated)
    return ModelPolicy(positions, seconds, cycle, fixed)
