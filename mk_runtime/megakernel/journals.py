"""Where the kernel keeps the pending updates of recurrent states, and how the host gets them back.

A sequence keeps its journal across parks, so the host has no work while it goes on decoding.
csrc/kernel/ops/delta_state.cuh has the same layout.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch

from mk_runtime.cache.states import SequenceState, StatePool
from mk_runtime.models.spec import DeltaNet, ModelSpec
from mk_runtime.sizes import MAX_COLUMNS, MAX_POSITIONS, PAGE_TOKENS


def head_bytes(mixer: DeltaNet, positions: int, dtype: torch.dtype = torch.bfloat16) -> int:
    """Of one head's journal in one layer."""
    fields = _fields(mixer, positions, dtype)
    return sum(kind.itemsize * math.prod(shape) for kind, shape in fields)


def journal_bytes(spec: ModelSpec, count: int, positions: int) -> int:
    mixers = (layer.mixer for layer in spec.layers if isinstance(layer.mixer, DeltaNet))
    return count * sum(mixer.value_heads * head_bytes(mixer, positions) for mixer in mixers)


class Journals:
    """The tensors of the fields all begin with `[layer, journal, head]`."""

    def __init__(
        self, pool: StatePool, count: int, positions: int, dtype: torch.dtype = torch.bfloat16
    ) -> None:
        self.pool, mixer = pool, pool.mixer
        shape = len(pool.tensor), count, mixer.value_heads, head_bytes(mixer, positions, dtype)
        self.tensor = pool.tensor.new_zeros(shape, dtype=torch.uint8)
        fields = _fields(mixer, positions, dtype)
        parts = self.tensor.split([kind.itemsize * math.prod(shape) for kind, shape in fields], 3)
        header, self.decays, self.deltas, self.keys, self.inputs = (
            part.view(kind).unflatten(3, shape)
            for part, (kind, shape) in zip(parts, fields, strict=True)
        )
        self.starts, self.counts = header[..., 0], header[..., 1]
        self.seats = self.tensor.new_zeros((MAX_COLUMNS, 3), dtype=torch.int32)
        """For each row of the batch: its slot, its `edge_slot` and its journal."""
        self.channels = _channels_of_heads(mixer).to(self.tensor.device)
        self._tail = mixer.conv_width - 1
        self._open: dict[SequenceState, int] = {}

    def seat(self, states: Sequence[SequenceState | None], positions: Sequence[int]) -> None:
        """For a batch that goes on from `positions`, while no step runs. None is an idle row."""
        if len(states) > (count := self.tensor.shape[1]):
            raise ValueError(f"A batch holds at most {count} rows, not {len(states)}.")
        for state in self._open.keys() - states:
            state.settle()
        seats = [(0, 0, 0)] * MAX_COLUMNS
        for row, (own, position) in enumerate(zip(states, positions, strict=True)):
            if own:
                if own not in self._open:
                    self._begin(own, position, min({*range(count)} - {*self._open.values()}))
                seats[row] = own.slot, own.edge_slot, self._open[own]
        self.seats.copy_(torch.tensor(seats))

    def _begin(self, state: SequenceState, position: int, journal: int) -> None:
        self.pool.commit(state, position)
        self.starts[:, journal], self.counts[:, journal] = position, 0
        tails = self.pool.tails[:, state.slot][:, :, self.channels]
        self.inputs[:, journal, :, : self._tail] = tails.transpose(1, 2)
        self._open[state] = journal
        state.take_back = partial(self._end, state)

    def _end(self, state: SequenceState) -> None:
        """It only reads, since the slot of a sequence that was discarded may have a new owner."""
        journal = self._open.pop(state)
        start, count = int(self.starts[0, journal, 0]), int(self.counts[0, journal, 0])
        if state.edge_slot and (edge := start - start % PAGE_TOKENS) > state.position:
            state.edge = edge
        by_head = self.inputs[..., self._tail :, :], self.decays, self.deltas, self.keys
        inputs, *others = (each[:, journal, :, :count].transpose(1, 2) for each in by_head)
        state.position, state.pending = start, self.pool.new_updates(count)
        state.pending.inputs[:, :, self.channels] = inputs.float()
        for place, values in zip(state.pending[1:], others, strict=True):
            place.copy_(values)


def _fields(
    mixer: DeltaNet, positions: int, dtype: torch.dtype
) -> list[tuple[torch.dtype, tuple[int, ...]]]:
    return [
        (torch.int32, (4,)),
        (torch.float32, (MAX_POSITIONS,)),
        (torch.float32, (positions, mixer.value_size)),
        (dtype, (positions, mixer.key_size)),
        (dtype, (mixer.conv_width - 1 + positions, 2 * mixer.key_size + mixer.value_size)),
    ]


def _channels_of_heads(mixer: DeltaNet) -> torch.Tensor:
    """`[value head, channel]`: those of its query, its key and its value."""
    queries, keys, values = torch.arange(mixer.channels).tensor_split(
        [mixer.key_values, 2 * mixer.key_values]
    )
    shared = torch.cat([each.view(mixer.key_heads, -1) for each in (queries, keys)], 1)
    shared = shared.repeat_interleave(mixer.value_heads // mixer.key_heads, 0)
    return torch.cat([shared, values.view(mixer.value_heads, -1)], 1)
