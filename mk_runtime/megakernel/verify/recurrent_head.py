"""For the reference interpreter: one head of a recurrent state, with its journal."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mk_runtime.forward.delta_net.plain import L2_EPS
from mk_runtime.megakernel.journals import Journals
from mk_runtime.models.weights import DeltaNetWeights
from mk_runtime.sizes import PAGE_TOKENS


class RecurrentHead:
    def __init__(self, journals: Journals, layer: int, row: int, head: int) -> None:
        """`layer` counts the recurrent layers only."""
        self._slot, self._edge_slot, journal = journals.seats[row].tolist()
        self._journals, self._at, self._head = journals, (layer, journal, head), head
        self._matrices, self._tails = journals.pool.matrices[layer], journals.pool.tails[layer]
        self._channels, self._inputs = journals.channels[head], journals.inputs[self._at]
        self._tail = self._tails.shape[1]

    def commit(self, position: int) -> None:
        own, at, matrix = self._journals, self._at, self._matrices[self._slot, self._head]
        start, kept = int(own.starts[at]), position - int(own.starts[at])
        if not 0 <= kept <= own.counts[at]:
            raise ValueError(f"A state at position {start} cannot go on from {position}.")
        for i in range(kept):
            matrix.mul_(own.decays[at][i]).addr_(own.deltas[at][i], own.keys[at][i].float())
            at_edge = self._edge_slot and (start + i + 1) % PAGE_TOKENS == 0
            for slot in (self._slot, self._edge_slot) if at_edge else (self._slot,):
                self._matrices[slot, self._head] = matrix
                self._tails[slot][:, self._channels] = self._inputs[i + 1 :][: self._tail].float()
        self._inputs[: self._tail] = self._inputs[kept:][: self._tail].clone()
        own.starts[at], own.counts[at] = position, 0

    def step(self, weights: DeltaNetWeights, projected: Tensor, norm_eps: float) -> Tensor:
        """Notes one position in the journal, and returns the head's output."""
        own, at, head, mixer = self._journals, self._at, self._head, self._journals.pool.mixer
        sizes = *mixer.projections, mixer.value_heads, mixer.value_heads
        inputs, gates, steps, betas = projected[: sum(sizes)].float().split(sizes)
        self._inputs[self._tail] = inputs[self._channels]
        taps = weights.convolution[self._channels, 0].float().T
        convolved = F.silu((taps * self._inputs[: self._tail + 1]).sum(0)).to(projected.dtype)
        query, key, value = convolved.float().chunk(3)
        query_scale, key_scale = ((each @ each + L2_EPS).rsqrt() for each in (query, key))
        step = F.softplus(steps[head] + weights.step_bias[head])
        decay = torch.exp(-weights.log_rate[head].exp() * step)
        matrix = self._matrices[self._slot, head] * decay
        delta = betas[head].sigmoid() * key_scale * (value - matrix @ key * key_scale)
        own.decays[at][0], own.deltas[at][0], own.keys[at][0], own.counts[at] = decay, delta, key, 1
        output = matrix.addr_(delta, key) @ query * query_scale * mixer.key_size**-0.5
        normed = F.rms_norm(output, output.shape, weights.head_norm.float(), norm_eps)
        return normed * F.silu(gates.view(mixer.value_heads, -1)[head])
