"""The scheduler process: loads the model, warms up, reports ready and serves."""

import gc
import logging
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import torch

from mk_frontend.messages import Abort, Continue, Generate, Link, Pause, ServerInfo
from mk_frontend.options import Options
from mk_runtime.cache.block_tables import PagedCache
from mk_runtime.cache.pools import PAGE_TOKENS, ByPool, KvPools
from mk_runtime.cache.sizing import sliding_window
from mk_runtime.decode.eager import EagerDecoder
from mk_runtime.decode.interface import Decoder
from mk_runtime.errors import DeviceFault, StartupError
from mk_runtime.forward.model import Forward
from mk_runtime.jit import find_nvcc
from mk_runtime.megakernel.kernel import Megakernel
from mk_runtime.models.checkpoint import load_weights
from mk_runtime.models.config import read_spec
from mk_runtime.models.dummy import dummy_weights
from mk_runtime.models.spec import ModelSpec
from mk_runtime.models.weights import Weights
from mk_runtime.runner.memory_plan import GIB, BatchLimits, Memory, choose_limits, size_pools
from mk_runtime.runner.placement import Placement, choose_placement
from mk_runtime.runner.step_times import time_steps
from mk_runtime.scheduler.loop import Scheduler
from mk_runtime.scheduler.prefill import Prefiller
from mk_runtime.scheduler.prefill_budget import PrefillCost, PrefillPacer
from mk_runtime.scheduler.stats import StatsCollector
from mk_runtime.scheduler.warm_up import warm_up
from mk_runtime.speculative.lengths import DraftPolicy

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
            if not scheduler.idle:
                scheduler.step()
    except DeviceFault as fault:
        log.critical("Decoding failed on the GPU, so the server stops: %s", fault)
        scheduler.fail_all(f"The server is stopping, because decoding failed on the GPU: {fault}")
        raise


def _start(
    options: Options, link: Link, resources: ExitStack
) -> tuple[Scheduler, ServerInfo, StatsCollector]:
    spec = read_spec(Path(options.model_path), fp8=options.quantization == "fp8")
    placement = choose_placement(options, spec)
    limits = choose_limits(options, spec, placement)
    if placement.backend == "megakernel":
        find_nvcc()  # Fail before the slow steps.
    weights = _load_model(options, spec, placement)

    pages = size_pools(options, spec, placement, limits, Memory.of(placement.device))
    with_reserved = ByPool(pages.full + 1, pages.sliding + 1)
    pools = KvPools.allocate(spec, with_reserved, placement.dtype, placement.device)
    cache = PagedCache(pages, sliding_window(spec), reuse=not options.disable_radix_cache)
    context = min(limits.context, cache.longest_sequence)
    _log_pools(pools, pages, context, limits)

    forward = Forward(spec, weights, pools)
    megakernel = None
    if placement.backend == "megakernel":
        log.info("Building the megakernel. It is compiled on the first start for each model shape.")
        megakernel = Megakernel(
            spec, weights, pools, context, limits.columns, max_positions=limits.positions
        )
    decoder = (
        _threaded(megakernel)
        if megakernel
        else EagerDecoder(forward, limits.columns, limits.positions)
    )
    resources.enter_context(closing(decoder))

    pacer = PrefillPacer(PrefillCost(spec), limits.chunk_tokens, time.monotonic)
    prefiller = Prefiller(forward, pools)
    scheduler = partial(
        Scheduler, cache, prefiller, decoder, pacer, context, text=link.text, max_rows=limits.rows
    )
    note = " The first start compiles attention kernels for minutes." if placement.on_gpu else ""
    log.info("Warming up prefill and decode.%s", note)
    forward.warm_up(limits.chunk_tokens)
    scheduler = partial(scheduler, drafts=_draft_policy(decoder, spec, limits))
    # A CPU has no kernels to load, and would spend seconds on a whole chunk.
    warm_up(scheduler, spec.vocab_size, limits if placement.on_gpu else BatchLimits(context, 2, 16))
    info = ServerInfo(
        decode_backend=placement.backend,
        device=placement.device.type,
        dtype=str(placement.dtype).removeprefix("torch."),
        vocab_size=spec.vocab_size,
        max_context=context,
        kv_tokens=pages.full * PAGE_TOKENS,
        page_size=PAGE_TOKENS,
        max_running_requests=limits.rows,
        chunked_prefill_size=limits.chunk_tokens,
        details={
            "device_name": placement.device_name,
            "quantization": "fp8" if spec.fp8 else None,
            "sliding_kv_tokens": pages.sliding * PAGE_TOKENS,
        },
    )
    serving = scheduler(link.send)
    expert_usage = megakernel.expert_usage if megakernel else None
    return serving, info, StatsCollector(serving, spec, placement.device_name, expert_usage, cache)


def _load_model(options: Options, spec: ModelSpec, placement: Placement) -> Weights:
    if options.load_format == "dummy":
        log.info("Making random weights.")
        weights = dummy_weights(spec, placement.dtype, placement.device)
    else:
        weights = load_weights(Path(options.model_path), spec, placement.dtype, placement.device)
    if placement.on_gpu:
        # The host's tensors are small from here on, and idle workers would spin beside decoding.
        torch.set_num_threads(1)
    return weights


def _log_pools(pools: KvPools, pages: ByPool[int], context: int, limits: BatchLimits) -> None:
    for name, count, tensor in zip(ByPool._fields, pages, pools.tensors, strict=True):
        if count:
            tokens, gib = count * PAGE_TOKENS, tensor.nbytes / GIB
            log.info("KV pool of the %s layers: %d tokens in %.2f GiB.", name, tokens, gib)
    if context < limits.context:
        log.warning("The KV pools limit a request to %d tokens, of %d.", context, limits.context)


def _draft_policy(decoder: Decoder, spec: ModelSpec, limits: BatchLimits) -> DraftPolicy | None:
    if limits.positions == 1:
        return None
    seconds = time_steps(decoder, spec.vocab_size)
    costs = ", ".join(f"{columns}: {each * 1e3:.1f}" for columns, each in seconds.items())
    log.info("Drafting by prompt lookup. Milliseconds a step, by its positions: %s.", costs)
    return DraftPolicy(limits.positions, seconds)


def _threaded(megakernel: Megakernel) -> Decoder:
    from mk_runtime.decode.threaded import ThreadedDecoder  # Only it needs the compiled module.

    return ThreadedDecoder(megakernel)
