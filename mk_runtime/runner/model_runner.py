"""One model on one device: its weights, its KV pools, its forward pass and its decoder."""

import logging
import time
from array import array
from collections.abc import Sequence
from pathlib import Path

import torch

from mk_frontend.options import Options
from mk_runtime.cache.draft_pools import allocate_shared_pools
from mk_runtime.cache.pools import KvPools
from mk_runtime.cache.states import SequenceState
from mk_runtime.decode.device import CudaDevice
from mk_runtime.decode.eager import EagerDecoder
from mk_runtime.decode.interface import Decoder, Row
from mk_runtime.forward.model import Forward
from mk_runtime.megakernel.drafting import Drafting
from mk_runtime.megakernel.kernel import Megakernel
from mk_runtime.megakernel.tools.synthetic import first_experts
from mk_runtime.models.checkpoint import load_weights
from mk_runtime.models.config import read_spec
from mk_runtime.models.dummy import dummy_weights
from mk_runtime.models.weights import Weights
from mk_runtime.runner.drafter_choice import choose_drafter, draft_weights
from mk_runtime.runner.host_memory import size_host_pools
from mk_runtime.runner.kernel_check import check_builds
from mk_runtime.runner.memory_plan import (
    GIB,
    Memory,
    choose_limits,
    kv_dtype,
    size_pools,
    within_slots,
)
from mk_runtime.runner.placement import choose_placement
from mk_runtime.sampling.params import Sampling
from mk_runtime.sizes import PAGE_TOKENS
from mk_runtime.speculative.draft_model import DraftModel

log = logging.getLogger(__name__)

TIMED_STEPS = 3


class ModelRunner:
    def __init__(self, options: Options) -> None:
        fp8, overrides = options.quantization == "fp8", options.json_model_override_args
        self.spec = spec = read_spec(Path(options.model_path), fp8, overrides)
        self.placement = place = choose_placement(options, spec)
        options, draft = choose_drafter(options, spec, place)
        self.options = options
        """With the drafter that was chosen."""
        self.limits = choose_limits(options, spec, place)
        self._weights = self._load_weights(options)
        own = draft_weights(options, draft, self._weights) if draft else None
        self._drafting: Drafting | None = None
        if draft and own and place.backend == "megakernel":
            self._drafting = Drafting.of(draft, own)  # Before the pools take the free memory.
        memory = Memory.of(place.device)
        self.capacity = size_pools(options, spec, place, self.limits, memory, draft)
        if spec.delta_net:
            self.limits = within_slots(self.limits, options, self.capacity[-1])
        pages, kv = [count + 1 for count in self.capacity], kv_dtype(options, place)
        self.draft_model: DraftModel | None = None
        if draft and own:
            shared = allocate_shared_pools(spec, draft, pages, kv, place.dtype, place.device)
            self.pools, self._own_pools = shared.whole, shared.target
            self.draft_model = DraftModel(own, shared.draft)
        else:
            self.pools = self._own_pools = KvPools.allocate(spec, pages, kv, place.device)
        self.host_capacity = size_host_pools(
            options, self.pools.unit_bytes, self.capacity, place.on_gpu
        )
        self._log_pools("KV pool", self.capacity)
        self._log_pools("Host cache", self.host_capacity or ())
        self.forward = Forward(spec, self._weights, self._own_pools)
        self.megakernel: Megakernel | None = None
        self.draft_kernel: Megakernel | None = None

    def start_decoder(self, context: int) -> Decoder:
        columns, positions = self.limits.columns, self.limits.positions
        simulated = self.options.simulate_accept_length
        if self.placement.backend == "eager":
            return EagerDecoder(self.forward, columns, positions, self.draft_model, simulated)
        from mk_runtime.decode.threaded import ThreadedDecoder  # Only it needs the compiled module.

        log.info("Building the megakernel. It is compiled on the first start for each model shape.")
        pool = self.options.simulate_expert_pool
        allowed = first_experts(self.spec, pool, self.placement.device) if pool else None
        self.megakernel = Megakernel(
            self.spec,
            self._weights,
            self._own_pools,
            context,
            columns,
            max_positions=positions,
            allowed_experts=allowed,
        )
        if model := self.draft_model:
            self.draft_kernel = Megakernel(
                model.pools.spec,
                model.weights.model,
                model.pools,
                context,
                columns,
                max_positions=positions,
                allowed_experts=allowed,
                drafting=self._drafting,
                page_tables=self.megakernel.page_tables,
            )
        device = CudaDevice(self.megakernel, self.draft_kernel, simulated)
        return ThreadedDecoder(device, self.megakernel.journals)

    def warm_up(self, context: int, check_kernel: bool) -> None:
        """Raises StartupError if the megakernel computes something else than the forward pass."""
        self.forward.warm_up(self.limits.chunk_tokens)
        if self.draft_model:
            self.draft_model.forward.warm_up(self.limits.chunk_tokens)
        # The check would take a routing that is simulated for a wrong one.
        if self.megakernel and check_kernel and not self.options.simulate_expert_pool:
            began = time.monotonic()
            worst = max(
                each.logits for each in check_builds(self.megakernel, self.forward, context)
            )
            message = "The megakernel agrees with the forward pass to %.1f%% (checked in %.1f s)."
            log.info(message, 100 * worst, time.monotonic() - began)

    def time_steps(self, decoder: Decoder) -> dict[int, float]:
        """Seconds a step, by its number of columns. The rows have no context, and write to page 0.

        A long context adds the same time to every width, so drafts pay a little better than this.
        """

        def row(seed: int) -> Row:
            token, pages = 7919 * (seed + 1) % self.spec.vocab_size, [[0]] * len(self.capacity)
            sampling, history = Sampling(temperature=1.0, seed=seed), array("q", [token])
            return Row(
                token,
                0,
                TIMED_STEPS,
                frozenset(),
                sampling,
                pages,
                history=history,
                state=SequenceState(),
            )

        def seconds(columns: int) -> float:
            decoder.resume([row(seed) for seed in range(columns)])
            began, tokens = time.perf_counter(), 0
            while tokens < TIMED_STEPS * columns and (emitted := decoder.poll(1)):
                tokens += len(emitted)
            elapsed = time.perf_counter() - began
            decoder.park()
            return elapsed / TIMED_STEPS

        widths = sorted({min(2**power, decoder.max_columns) for power in range(6)})
        return {columns: min(seconds(columns), seconds(columns)) for columns in widths}

    def _log_pools(self, name: str, capacity: Sequence[int]) -> None:
        for group, pages in zip(self.pools.groups, capacity, strict=False):
            tokens, gib = pages * PAGE_TOKENS, pages * group.page_bytes / GIB
            log.info("%s of the %s layers: %d tokens in %.2f GiB.", name, group.kind, tokens, gib)
        if self.pools.states and capacity:
            gib = capacity[-1] * self.pools.unit_bytes[-1] / GIB
            log.info("%s of the recurrent layers: %d states in %.2f GiB.", name, capacity[-1], gib)

    def _load_weights(self, options: Options) -> Weights:
        dtype, device = self.placement.dtype, self.placement.device
        if options.load_format == "dummy":
            log.info("Making random weights.")
            weights = dummy_weights(self.spec, dtype, device)
        else:
            weights = load_weights(Path(options.model_path), self.spec, dtype, device)
        if self.placement.on_gpu:
            # Only small tensors are left on the host, and idle workers would spin.
            torch.set_num_threads(1)
        return weights
