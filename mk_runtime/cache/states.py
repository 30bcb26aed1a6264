"""The memory that holds the states of recurrent layers, in slots.

KV for a token that is thrown away is simply overwritten, but a state cannot be taken back. So a
decode step leaves the state alone, and sets its updates aside. Those of the tokens that were kept
are committed when the sequence goes on. A step can thus be repeated, or cut short anywhere.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from mk_runtime.models.spec import DeltaNet, ModelSpec
from mk_runtime.sizes import PAGE_TOKENS


class Updates(NamedTuple):
    """What each token does to a state. All are float32, and begin with `[layer, token]`."""

    inputs: Tensor
    """`[channel]`, before the convolution."""
    decays: Tensor
    """`[head]`. A head's matrix is first multiplied by this."""
    deltas: Tensor
    """`[head, value]`. Then its outer product with the key is added."""
    keys: Tensor
    """`[head, key]`"""

    @staticmethod
    def shapes(mixer: DeltaNet) -> list[tuple[int, ...]]:
        heads = mixer.value_heads
        return [(mixer.channels,), (heads,), (heads, mixer.value_size), (heads, mixer.key_size)]


@dataclass(eq=False)
class SequenceState:
    """A sequence's slot, which stays its own across parks. Slot 0 is for warm-up."""

    slot: int = 0
    position: int = 0
    """How many tokens the slot has taken in."""
    pending: Updates | None = None
    """Of the last decode step, which began at `position`."""
    saves: dict[int, int] = field(default_factory=dict)
    """Positions at which prefill is to copy the state, each with the slot for the copy."""
    edge_slot: int = 0
    """Unless 0, it gets a copy of the state at each page edge that decoding crosses."""
    edge: int = 0
    """The position of that copy."""
    take_back: Callable[[], None] | None = None
    """While the megakernel advances the slot, `position`, `pending` and `edge` are out of date."""

    def settle(self) -> None:
        """Bring them up to date. No step of the sequence may be running."""
        take_back, self.take_back = self.take_back, None
        if take_back:
            take_back()


def state_bytes(spec: ModelSpec) -> int:
    """Of one slot. 0 for a model without recurrent layers."""
    mixers = (layer.mixer for layer in spec.layers)
    return sum(4 * mixer.state_values for mixer in mixers if isinstance(mixer, DeltaNet))


class StatePool:
    """States stay in float32, since each rounding would last for the rest of the sequence."""

    def __init__(self, mixer: DeltaNet, layers: int, slots: int, device: torch.device) -> None:
        """`slots` includes slot 0."""
        self.mixer = mixer
        self.tensor = torch.zeros(layers, 1, slots, mixer.state_values, device=device)
        """Its first three axes are like a KV pool's, so the host tier copies both alike."""
        self._slots = self.tensor[:, 0]
        matrix = mixer.value_heads, mixer.value_size, mixer.key_size
        tail = mixer.conv_width - 1, mixer.channels
        self.matrices = self._slots[..., : -tail[0] * tail[1]].unflatten(2, matrix)
        """`[layer, slot, head, value, key]`"""
        self.tails = self._slots[..., -tail[0] * tail[1] :].unflatten(2, tail)
        """The convolution's last inputs, as `[layer, slot, token, channel]`."""

    def new_updates(self, tokens: int) -> Updates:
        shapes = Updates.shapes(self.mixer)
        return Updates(*(self.tensor.new_empty(len(self.tensor), tokens, *each) for each in shapes))

    def copy(self, source: int, target: int) -> None:
        self._slots[:, target] = self._slots[:, source]

    def synchronize(self) -> None:
        """Before the host tier, whose copies have streams of their own, may touch a slot."""
        if self.tensor.is_cuda:
            torch.cuda.current_stream().synchronize()

    def commit(self, state: SequenceState, position: int) -> None:
        """Bring a state to `position`, and drop the pending updates of any later tokens."""
        state.settle()
        pending, state.pending = state.pending, None
        if position == 0:
            self._slots[:, state.slot] = 0
            state.position = 0
        count = position - state.position
        if not 0 <= count <= (pending.decays.shape[1] if pending else 0):
            raise ValueError(f"A state at position {state.position} cannot go on from {position}.")
        matrices, tail = self.matrices[:, state.slot], self.tails[:, state.slot]
        for token in range(count):
            inputs, decays, deltas, keys = (each[:, token] for each in pending or ())
            matrices.mul_(decays[..., None, None]).addcmul_(deltas[..., None], keys[:, :, None])
            tail.copy_(torch.cat((tail[:, 1:], inputs[:, None]), 1))
            state.position += 1
            if state.edge_slot and state.position % PAGE_TOKENS == 0:
                self.copy(state.slot, state.edge_slot)
                state.edge = state.position
