"""Runs the Gated DeltaNet layers of a ragged batch on the sequences' states."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from mk_runtime.cache.states import SequenceState, StatePool, Updates
from mk_runtime.forward.batch import Chunk
from mk_runtime.forward.delta_net.spans import Spans, upload
from mk_runtime.models.spec import ModelSpec
from mk_runtime.models.weights import LayerWeights


class Segment(NamedTuple):
    """Rows of a batch that follow each other in one sequence, with no snapshot between them."""

    rows: range
    slot: int
    targets: list[int]
    """The slots that get the state at its end."""


@dataclass(frozen=True)
class Round:
    """At most one segment of each chunk, so that all can run at once."""

    rows: Tensor | slice
    spans: Spans
    sources: Tensor
    targets: Tensor
    """With `sources`: which span's final state goes to which slot."""


class DeltaNetLayers:
    def __init__(self, spec: ModelSpec, pool: StatePool, ops: ModuleType) -> None:
        """`ops` is `plain` or `fused`, which have the same functions."""
        self._pool, self._mixer, self._ops = pool, pool.mixer, ops
        self._norm_eps = spec.norm_eps
        self._layers = [i for i, layer in enumerate(spec.layers) if layer.mixer == pool.mixer]
        self._device = pool.tensor.device

    def plan(self, chunks: Sequence[Chunk]) -> None:
        """Once for all layers. Afterwards, the chunks' states count as having taken the pass."""
        states = [chunk.state for chunk in chunks if chunk.state]
        if len(states) < len(chunks) or len({chunk.tentative for chunk in chunks}) > 1:
            raise ValueError("Recurrent layers need chunks with states, all or none tentative.")
        for chunk, state in zip(chunks, states, strict=True):
            self._pool.commit(state, chunk.start)
        lengths = [len(chunk.tokens) for chunk in chunks]
        self._spans = Spans.of(lengths, [state.slot for state in states], self._device)
        # The convolution reads each chunk's rows behind those of its tail.
        tail, edges = self._mixer.conv_width - 1, self._spans.edges
        firsts = np.array(edges[:-1]) + tail * np.arange(len(chunks))
        windows = np.arange(edges[-1]) + tail * np.arange(len(chunks)).repeat(lengths)
        self._windows = upload(windows, self._device)
        self._token_rows = upload(windows + tail, self._device)
        self._tail_rows = upload(firsts[:, None] + np.arange(tail), self._device)
        self._updates = self._pool.new_updates(edges[-1]) if chunks[0].tentative else None
        if self._updates:
            for state, (start, end) in zip(states, pairwise(edges), strict=True):
                state.pending = Updates(*(each[:, start:end] for each in self._updates))
        else:
            self._plan_rounds(chunks, states, windows)

    def __call__(self, index: int, layer: LayerWeights, normed: Tensor) -> Tensor:
        """Returns the input of the layer's output projection."""
        weights, place = layer.delta_net, self._layers.index(index)
        assert weights
        mixer, tails = self._mixer, self._pool.tails[place]
        inputs, gates = layer.qkv.linear(normed).split(mixer.projections, 1)
        extended = inputs.new_empty(len(inputs) + self._tail_rows.numel(), mixer.channels)
        extended[self._tail_rows] = tails[self._spans.slots].to(inputs.dtype)
        extended[self._token_rows] = inputs
        qkv = self._ops.convolve(extended, self._windows, weights.convolution)
        steps, betas = F.linear(normed, weights.step_and_beta).float().chunk(2, 1)
        log_decays = F.softplus(steps + weights.step_bias).mul_(weights.log_rate.exp()).neg_()
        rule = qkv, log_decays, betas.sigmoid().contiguous()
        if self._updates:
            updates = Updates(*(each[place] for each in self._updates))
            updates.inputs.copy_(inputs)
            outputs = self._ops.step(mixer, *rule, self._pool.matrices[place], self._spans, updates)
        else:
            tails[self._tail_targets] = extended[self._last_rows].float()
            del extended
            outputs = self._scan(self._pool.matrices[place], *rule)
        outputs = F.rms_norm(outputs, [mixer.value_size], weights.head_norm, self._norm_eps)
        return outputs.flatten(1).mul_(F.silu(gates))

    def _scan(self, matrices: Tensor, qkv: Tensor, log_decays: Tensor, betas: Tensor) -> Tensor:
        outputs = qkv.new_empty(len(qkv), self._mixer.value_heads, self._mixer.value_size)
        for each in self._rounds:
            held, rows = matrices[each.spans.slots], each.rows
            rule = qkv[rows], log_decays[rows], betas[rows]
            outputs[rows] = self._ops.scan(self._mixer, *rule, held, each.spans)
            matrices[each.targets] = held[each.sources]
        return outputs

    def _plan_rounds(
        self, chunks: Sequence[Chunk], states: Sequence[SequenceState], windows: np.ndarray
    ) -> None:
        by_chunk = list(map(_segments, chunks, states, self._spans.edges))
        self._rounds = [self._round([*filter(None, each)]) for each in zip_longest(*by_chunk)]
        ends = {
            slot: windows[segment.rows[-1]] + 1
            for segments in by_chunk
            for segment in segments
            for slot in segment.targets
        }
        last_rows = np.array([*ends.values()])[:, None] + np.arange(self._mixer.conv_width - 1)
        self._tail_targets = upload([*ends], self._device)
        self._last_rows = upload(last_rows, self._device)
        for chunk, state in zip(chunks, states, strict=True):
            state.position = chunk.end

    def _round(self, segments: list[Segment]) -> Round:
        lengths = [len(segment.rows) for segment in segments]
        rows: Tensor | slice = slice(segments[0].rows.start, segments[-1].rows.stop)
        if any(one.rows.stop != other.rows.start for one, other in pairwise(segments)):
            ranges = [np.arange(each.rows.start, each.rows.stop) for each in segments]
            rows = upload(np.concatenate(ranges), self._device)
        spans = Spans.of(lengths, [segment.slot for segment in segments], self._device)
        copies = [(i, slot) for i, segment in enumerate(segments) for slot in segment.targets]
        return Round(rows, spans, *upload(np.array(copies).T, self._device))


def _segments(chunk: Chunk, state: SequenceState, first_row: int) -> list[Segment]:
    ends = sorted({chunk.end, *(each for each in state.saves if chunk.start < each < chunk.end)})
    shift = first_row - chunk.start
    return [
        Segment(
            range(start + shift, end + shift),
            state.slot,
            [state.slot, state.saves[end]] if end in state.saves else [state.slot],
        )
        for start, end in pairwise([chunk.start, *ends])
    ]
