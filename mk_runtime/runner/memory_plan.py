"""Turns the flags and the free memory into the sizes of the batch, the chunks and the pools."""

import logging
from dataclasses import dataclass, replace

import psutil
import torch

from mk_frontend.options import Options
from mk_runtime.cache.draft_pools import shared_groups
from mk_runtime.cache.groups import FULL, CacheGroup, cache_groups
from mk_runtime.cache.sizing import MAX_LAYER_BYTES, PoolRequest, plan_pools, plan_state_slots
from mk_runtime.cache.states import state_bytes
from mk_runtime.errors import StartupError
from mk_runtime.forward.model import activation_bytes
from mk_runtime.megakernel.geometry import draft_head_format
from mk_runtime.megakernel.journals import journal_bytes
from mk_runtime.models.drafts.weights import draft_weight_bytes
from mk_runtime.models.loader.memory import free_bytes, weight_bytes
from mk_runtime.models.spec import ModelSpec
from mk_runtime.runner.placement import Placement
from mk_runtime.sizes import MAX_COLUMNS, MAX_POSITIONS, PAGE_TOKENS, pages_for

log = logging.getLogger(__name__)

GIB = 2**30
GPU_CHUNK_TOKENS = 8192
CPU_CHUNK_TOKENS = 2048
# For --chunked-prefill-size -1. The activations of a whole long context would not fit on the GPU.
UNCHUNKED_TOKENS = 32_768
# For the megakernel's buffers, kernels that load later, and gaps in PyTorch's allocator.
GPU_MARGIN_BYTES = GIB
# Other programs need the host's memory too, so the pools take more only when a flag says so.
CPU_POOL_BYTES = 2 * GIB


@dataclass(frozen=True)
class BatchLimits:
    context: int
    rows: int
    chunk_tokens: int
    positions: int = 1
    """Of a row in a decode step. Above 1, rows have drafts."""

    @property
    def columns(self) -> int:
        return min(self.rows * self.positions, MAX_COLUMNS)


@dataclass(frozen=True)
class Memory:
    """In bytes, with the weights in place."""

    free: int
    total: int

    @staticmethod
    def of(device: torch.device) -> "Memory":
        if device.type == "cuda":
            return Memory(free_bytes(device), torch.cuda.mem_get_info(device)[1])
        return Memory(free_bytes(device), psutil.virtual_memory().total)


def choose_limits(options: Options, spec: ModelSpec, placement: Placement) -> BatchLimits:
    context = options.context_length or spec.max_positions
    if context > spec.max_positions:
        raise StartupError(
            f"--context-length is {context}, but the model has {spec.max_positions} positions."
        )
    rows = options.max_running_requests or MAX_COLUMNS
    if rows > MAX_COLUMNS:
        log.warning("--max-running-requests is lowered to %d; further requests queue.", MAX_COLUMNS)
    default_chunk = GPU_CHUNK_TOKENS if placement.on_gpu else CPU_CHUNK_TOKENS
    rows = min(rows, MAX_COLUMNS)
    chunk_tokens = min(options.chunked_prefill_size or default_chunk, rows * context)
    if options.chunked_prefill_size == -1:
        chunk_tokens = min(context, UNCHUNKED_TOKENS)
        log.info("Prompts of up to %d tokens are prefilled in one pass.", chunk_tokens)
    return BatchLimits(context, rows, chunk_tokens, _positions(options))


def _positions(options: Options) -> int:
    if options.speculative_algorithm is None:
        return 1
    wanted = options.speculative_num_draft_tokens or MAX_POSITIONS
    if wanted > MAX_POSITIONS:
        log.warning("--speculative-num-draft-tokens is lowered to %d.", MAX_POSITIONS)
    positions = min(wanted, MAX_POSITIONS)
    if (simulated := options.simulate_accept_length or 0) > positions:
        raise StartupError(
            f"--simulate-accept-length is {simulated:g}, but a step has {positions} positions."
        )
    return positions


def kv_dtype(options: Options, placement: Placement) -> torch.dtype:
    return torch.float8_e4m3fn if options.kv_cache_dtype else placement.dtype


def size_pools(
    options: Options,
    spec: ModelSpec,
    placement: Placement,
    limits: BatchLimits,
    memory: Memory,
    draft: ModelSpec | None = None,
) -> tuple[int, ...]:
    """Usable pages of each cache group, and then the slots for states, if the model has any."""
    max_tokens = options.max_total_tokens
    if max_tokens is not None and max_tokens < PAGE_TOKENS:
        raise StartupError(f"--max-total-tokens must be at least one page of {PAGE_TOKENS} tokens.")
    budget = _pool_bytes(options, spec, placement, limits, memory, draft)
    if max_tokens is None and options.mem_fraction_static is None and not placement.on_gpu:
        budget = min(budget // 2, CPU_POOL_BYTES)
        max_tokens = MAX_COLUMNS * pages_for(limits.context) * PAGE_TOKENS

    ratio = options.swa_full_tokens_ratio
    request = PoolRequest(budget, limits.rows, limits.chunk_tokens, max_tokens, ratio)
    slots = []
    if slot_bytes := state_bytes(spec):
        slots = [_state_slots(options, spec, request)]
        request = replace(request, budget_bytes=budget - (slots[0] + 1) * slot_bytes)
    pages = plan_pools(_groups(options, spec, placement, draft), request)
    if ratio is not None and pages[FULL] and not all(pages):
        raise StartupError(f"--swa-full-tokens-ratio {ratio} leaves the sliding layers no page.")
    if not all(pages):
        raise StartupError(
            f"Too little memory for the KV cache: {memory.free / GIB:.2f} GiB is free beside the "
            f"weights, so lower --chunked-prefill-size (now {limits.chunk_tokens}) or free some."
        )
    if options.max_total_tokens and pages[FULL] < options.max_total_tokens // PAGE_TOKENS:
        log.warning("Memory lowers --max-total-tokens to %d.", pages[FULL] * PAGE_TOKENS)
    return *pages, *slots


def _state_slots(options: Options, spec: ModelSpec, request: PoolRequest) -> int:
    assert spec.delta_net
    slot_bytes, wanted = state_bytes(spec), options.max_mamba_cache_size
    slots = wanted or plan_state_slots(slot_bytes, request, not options.disable_radix_cache)
    slots = min(slots, MAX_LAYER_BYTES // (4 * spec.delta_net.state_values) - 1)
    if wanted and (slots + 1) * slot_bytes >= request.budget_bytes:
        raise StartupError(
            f"--max-mamba-cache-size {wanted} leaves no memory for KV: a state takes "
            f"{slot_bytes / 2**20:.1f} MiB, and {request.budget_bytes / GIB:.2f} GiB is to be had."
        )
    if slots < 2 and not options.disable_radix_cache:
        raise StartupError("--max-mamba-cache-size must be at least 2, for a state and a snapshot.")
    if wanted and slots < wanted:
        log.warning("--max-mamba-cache-size is lowered to %d.", slots)
    return slots


def within_slots(limits: BatchLimits, options: Options, slots: int) -> BatchLimits:
    """A decoding request has two slots: its state, and the snapshot at its last page edge."""
    rows = min(limits.rows, slots if options.disable_radix_cache else slots // 2)
    if rows < limits.rows:
        message = "At most %d requests run at once, unless --max-mamba-cache-size is above %d."
        log.log(
            logging.WARNING if options.max_running_requests else logging.INFO, message, rows, slots
        )
    return replace(limits, rows=rows)


def _groups(
    options: Options, spec: ModelSpec, placement: Placement, draft: ModelSpec | None
) -> tuple[CacheGroup, ...]:
    dtype = kv_dtype(options, placement)
    if draft:
        return shared_groups(spec, draft, dtype, placement.dtype)
    return cache_groups(spec, dtype)


def _pool_bytes(
    options: Options,
    spec: ModelSpec,
    placement: Placement,
    limits: BatchLimits,
    memory: Memory,
    draft: ModelSpec | None,
) -> int:
    dtype = kv_dtype(options, placement)
    working = sum(
        activation_bytes(each, placement.dtype, placement.device, limits.chunk_tokens, dtype)
        for each in filter(None, (spec, draft))
    )
    if placement.backend == "megakernel":
        working += journal_bytes(spec, limits.columns, limits.positions)
    spare = memory.free - working - (GPU_MARGIN_BYTES if placement.on_gpu else 0)
    if (fraction := options.mem_fraction_static) is None:
        return spare
    weights = weight_bytes(spec, placement.dtype)
    if draft:
        weights += draft_weight_bytes(draft, placement.dtype)
        if placement.backend == "megakernel" and draft_head_format(draft).value_bytes:
            weights += spec.vocab_size * spec.hidden_size
    allowed = int(fraction * memory.total) - weights
    if allowed < 2 * sum(group.page_bytes for group in _groups(options, spec, placement, draft)):
        raise StartupError(
            f"Too little memory for the KV cache: --mem-fraction-static {fraction} allows "
            f"{fraction * memory.total / GIB:.2f} GiB, and the weights take {weights / GIB:.2f}."
        )
    if allowed > spare > 0:
        log.warning(
            "--mem-fraction-static %s would leave prefill no room, so the KV cache gets %.2f GiB.",
            fraction,
            spare / GIB,
        )
    return min(allowed, spare)
