"""Runs the Gated DeltaNet layers of a ragged batch on the sequences' states."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from mk_runtime.cache.states import StatePool, Updates
from mk_runtime.forward.batch import Chunk
from mk_runtime.forward.delta_net.spans import Spans
from mk_runtime.forward.ops.activations import Activations
from mk_runtime.models.spec import ModelSpec
from mk_runtime.models.weights import LayerWeights


class DeltaNetLayers:
    def __init__(
        self, spec: ModelSpec, pool: StatePool, dtype: torch.dtype, ops: ModuleType
    ) -> None:
        """`ops` is `plain` or `fused`, which have the same functions."""
        self._pool, self._mixer, self._dtype, self._ops = pool, pool.mixer, dtype, ops
        self._layers = [i for i, layer in enumerate(spec.layers) if layer.mixer == pool.mixer]

    def plan(self, chunks: Sequence[Chunk]) -> None:
        """Once for all layers. Afterwards, the chunks' states count as having taken the pass."""
        states = [chunk.state for chunk in chunks if chunk.state]
        if len(states) < len(chunks) or len({chunk.tentative for chunk in chunks}) > 1:
            raise ValueError("Recurrent layers need chunks with states, all or none tentative.")
        lengths, snapshots = [len(chunk.tokens) for chunk in chunks], {}
        for chunk, state, end_row in zip(chunks, states, accumulate(lengths), strict=True):
            self._pool.commit(state, chunk.start)
            for position, slot in state.saves.items():
                if chunk.start < position <= chunk.end:
                    snapshots[end_row - chunk.end + position] = slot
        slots = [state.slot for state in states]
        self._spans = Spans.of(lengths, slots, snapshots, self._pool.tensor.device)
        # A copy, so that one kernel can read the old tails and write the new ones.
        self._old_tails = self._pool.tails[:, self._spans.slot_tensor].to(self._dtype)
        self._updates = self._pool.new_updates(sum(lengths)) if chunks[0].tentative else None
        for chunk, state, rows in zip(chunks, states, pairwise(self._spans.edges), strict=True):
            if self._updates:
                state.pending = Updates(*(each[:, slice(*rows)] for each in self._updates))
            else:
                state.position = chunk.end

    def __call__(
        self, index: int, layer: LayerWeights, normed: Activations
    ) -> tuple[Tensor, Tensor]:
        """The heads' outputs and their gates, both `[token, head, value]`."""
        weights, place = layer.delta_net, self._layers.index(index)
        assert weights
        mixer, ops, spans = self._mixer, self._ops, self._spans
        inputs, gates = normed.times(layer.qkv).split_with_sizes(mixer.projections, 1)
        tails = None if self._updates else self._pool.tails[place]
        qkv = ops.convolve(inputs, weights.convolution, self._old_tails[place], tails, spans)
        rule = qkv, *ops.decays_and_betas(F.linear(normed.rows, weights.step_and_beta), weights)
        if self._updates:
            updates = Updates(*(each[place] for each in self._updates))
            updates.inputs.copy_(inputs)
            heads = ops.step(mixer, *rule, self._pool.matrices[place], spans, updates)
        else:
            heads = ops.scan(mixer, *rule, self._pool.matrices[place], spans)
        return heads, gates.view(heads.shape)
