"""Compares each build of the megakernel with the forward pass, on the weights that will be served.

The kernel is compiled on the user's machine, and a compiler has got it wrong before.
"""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from mk_runtime.cache.states import SequenceState
from mk_runtime.errors import StartupError
from mk_runtime.forward.model import Chunk, Forward, Routing
from mk_runtime.megakernel.kernel import Megakernel
from mk_runtime.megakernel.schedule import BATCH_SIZES
from mk_runtime.models.spec import ExpertMlp
from mk_runtime.sizes import MAX_POSITIONS, PAGE_TOKENS

TOLERANCE = 0.15
"""Of a row's relative error. Rounding alone gives a few percent, and more in a few rows."""
ROUTING_TOLERANCE = 0.5
"""How far a chosen expert may lie below the top k, in standard deviations of the router logits."""
ATTEMPTS = 3
"""Deep models amplify rounding on some tokens, but a wrong column is wrong on most of them."""
GROSS_ERROR = 0.5
"""More than rounding explains, in any column."""
_LONGEST_OWN_CONTEXT = 16


@dataclass(frozen=True)
class Difference:
    """The worst row's."""

    logits: float
    kv: float
    """Or of a recurrent state, if that is worse."""
    routing: float

    @property
    def is_small(self) -> bool:
        return self.logits <= TOLERANCE >= self.kv and self.routing <= ROUTING_TOLERANCE


def check_builds(kernel: Megakernel, forward: Forward, context: int) -> list[Difference]:
    """Raises StartupError. It uses the pools' first pages, and leaves them zero."""
    check, differences = _Check(kernel, forward.with_unrounded_inputs(), context), []
    for columns in (min(n, kernel.max_columns) for n in BATCH_SIZES if n // 2 < kernel.max_columns):
        for positions in {1, min(kernel.max_positions, columns)}:
            found = judge(check.step(columns // positions, positions) for _ in range(ATTEMPTS))
            if not found.is_small:
                raise StartupError(
                    f"The megakernel's build for {columns} columns disagrees with the forward "
                    f"pass (logits by {found.logits:.0%}, KV by {found.kv:.0%}, routing by "
                    f"{found.routing:.1f} standard deviations), so nvcc may have miscompiled it: "
                    "try another CUDA release, or pass --decode-backend eager. --skip-kernel-check "
                    "serves regardless."
                )
            differences.append(found)
    check.clear()
    return differences


def judge(attempts: Iterable[Tensor]) -> Difference:
    """Each column counts with its best attempt, since among 32 one is often unlucky.

    An attempt is `[field of Difference, column]`. One with a gross error counts as it is, so that
    a fault which moves between columns still shows. No more are taken than are needed.
    """
    least = torch.tensor(torch.inf)
    for errors in attempts:
        least = errors.fmin(least) if (errors[:2] <= GROSS_ERROR).all() else errors
        if (found := Difference(*least.amax(1).tolist())).is_small:
            break
    return found


class _Check:
    """Each row has a page of its own, behind one page that all share if there is room for that."""

    def __init__(self, kernel: Megakernel, forward: Forward, context: int) -> None:
        self._kernel, self._forward, self._random = kernel, forward, random.Random(0)
        self._pools = [pool.view(torch.uint8) for pool in kernel.pools.tensors]
        pages = min(pool.shape[2] for pool in self._pools) - 1
        shared = [1] if pages > kernel.max_columns and context >= 2 * PAGE_TOKENS else []
        if states := kernel.pools.states:  # A row's slot has the number of its page.
            shared, pages = [], min(pages, states.tensor.shape[2] - 1)
        self._room = context - len(shared) * PAGE_TOKENS
        own_pages = range(len(shared) + 1, len(shared) + min(pages, kernel.max_columns) + 1)
        longest = max(0, min(_LONGEST_OWN_CONTEXT, self._room - MAX_POSITIONS))
        if shared:
            forward.hidden([self._chunk(PAGE_TOKENS, 0, shared)])
        self._prompts = [
            self._chunk(page % (longest + 1), len(shared) * PAGE_TOKENS, [*shared, page])
            for page in own_pages
        ]
        self._prefill()

    def step(self, rows: int, positions: int) -> Tensor:
        """An attempt. Near-ties flip experts, so the forward pass is given the kernel's choices."""
        count = min(positions, self._room)
        chunks = [self._chunk(count, each.end, each.pages[0]) for each in self._prompts[:rows]]
        chunks = [replace(chunk, tentative=self._kernel.journals is not None) for chunk in chunks]
        columns = [row + rows * i for row in range(len(chunks)) for i in range(count)]
        places = [(c.pages[0][-1], p % PAGE_TOKENS) for c in chunks for p in range(c.start, c.end)]
        self._take_kv(places)
        logits, chosen = self._run_kernel(chunks, columns, rows, positions)
        kv, routing = self._take_kv(places), Routing(forced=chosen)
        expected = self._forward.all_logits(chunks, routing)
        kv_errors = _errors(kv, self._take_kv(places))
        state_errors = self._commit_errors(chunks, rows, positions).repeat_interleave(count)
        shortfalls = (_shortfalls(routing.logits[i], chosen[i]) for i in chosen)
        return torch.stack(
            [
                _errors(*(each - each.mean(1, keepdim=True) for each in (logits, expected))),
                kv_errors.maximum(state_errors),
                reduce(torch.maximum, shortfalls, torch.zeros(len(columns))),
            ]
        )

    def clear(self) -> None:
        for pool in self._pools:
            pool[:, :, : self._prompts[-1].pages[0][-1] + 1] = 0
        self._kernel.positions.fill_(-1)
        self._kernel.state.expert_usage.zero_()

    def _chunk(self, count: int, start: int, table: list[int]) -> Chunk:
        tokens = self._random.choices(range(self._forward.spec.vocab_size), k=count)
        state = SequenceState(table[-1], start)
        return Chunk(tokens, start, [table] * len(self._pools), state=state)

    def _prefill(self) -> None:
        if filled := [prompt for prompt in self._prompts if prompt.tokens]:
            self._forward.hidden(filled)

    def _commit_errors(self, chunks: Sequence[Chunk], rows: int, positions: int) -> Tensor:
        """One more step makes the kernel commit the chunks. One recurrent layer stands for all."""
        kernel, pool = self._kernel, self._kernel.pools.states
        if pool is None:
            return torch.zeros(len(chunks))
        states, slots = pool.tensor[0, 0], slice(1, len(chunks) + 1)
        before = states[slots].clone()
        kernel.positions.add_((kernel.positions >= 0) * len(chunks[0].tokens))
        kernel.launch(rows, positions)
        kernel.synchronize()
        found = states[slots].clone()
        states[slots] = before
        for chunk in chunks:
            assert chunk.state
            pool.commit(chunk.state, chunk.end)
        parts = (
            each.tensor_split([pool.matrices[0, 0].numel()], 1) for each in (found, states[slots])
        )
        errors = torch.maximum(*map(_errors, *parts))
        self._prefill()
        return errors

    def _run_kernel(
        self, chunks: Sequence[Chunk], columns: list[int], rows: int, positions: int
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """The columns' logits, and their experts in each layer that has some."""
        kernel, as_tensor = self._kernel, self._kernel.tokens.new_tensor
        kernel.positions.fill_(-1)
        kernel.positions[columns] = as_tensor([p for c in chunks for p in range(c.start, c.end)])
        kernel.tokens[columns] = as_tensor([token for chunk in chunks for token in chunk.tokens])
        tables = as_tensor([chunk.pages[0] for chunk in chunks])
        kernel.page_tables[:, : len(tables), : tables.shape[1]] = tables
        if kernel.journals:
            states = [SequenceState(chunk.pages[0][-1], chunk.start) for chunk in chunks]
            kernel.journals.seat(states, [chunk.start for chunk in chunks])
        kernel.launch(rows, positions)
        kernel.synchronize()
        layers = enumerate(self._forward.spec.layers)
        chosen = kernel.state.chosen_experts[:, columns].clamp(0, kernel.geometry.expert_count - 1)
        routed = {i: chosen[i] for i, layer in layers if isinstance(layer.mlp, ExpertMlp)}
        return kernel.logits[columns], routed

    def _take_kv(self, places: list[tuple[int, int]]) -> Tensor:
        """A row for each place, which is then zeroed so that a missing write shows."""
        pages, offsets = map(list, zip(*places, strict=True))
        parts = [pool[:, :, pages, :, offsets].flatten(1) for pool in self._pools]
        for pool in self._pools:
            pool[:, :, pages, :, offsets] = 0
        return torch.cat(parts, 1).view(self._kernel.pools.groups[0].dtype).float()


def _errors(found: Tensor, expected: Tensor) -> Tensor:
    """Rows that the forward pass itself cannot compute say nothing about the kernel."""
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)
    return errors.where(expected.isfinite().all(1), 0).cpu()


def _shortfalls(logits: Tensor, chosen: Tensor) -> Tensor:
    ranked = logits.gather(1, chosen.long()).sort(descending=True).values
    gaps = (logits.topk(chosen.shape[1]).values - ranked).abs().amax(1) / logits.std(1)
    return gaps.nan_to_num(0).cpu()
