"""What the scheduler and a decoder agree on."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from mk_runtime.cache.pools import PageTables
from mk_runtime.cache.states import SequenceState
from mk_runtime.sampling.params import Mask, Penalties, Sampled, Sampling


@dataclass(frozen=True)
class Row:
    """A sequence whose KV is in place for every position before `position`."""

    token: int
    position: int
    """Where `token` stands. The next step writes its KV and samples its successor."""
    remaining: int
    """The row ends by itself after this many tokens, or on a stop token."""
    stop_tokens: frozenset[int]
    sampling: Sampling
    pages: PageTables
    penalties: Penalties | None = None
    """Its counts include `token`."""
    masked: bool = False
    """Each step waits for `Decoder.allow`."""
    history: "array[int] | None" = None
    """The tokens up to and including `token`, which a decoder that drafts needs."""
    uses_draft_model: bool = False
    """The draft model's KV is in place as the target's is, and is again after `park`."""
    state: SequenceState | None = None
    """Of recurrent layers. It is not copied: the last step's updates stay pending in it."""


Emitted = list[tuple[int, Sampled]]
"""New tokens in order, each with the index of its row."""


class Decoder(Protocol):
    """Decodes a batch between `resume` and `park`. It starts parked.

    Once a row's last token has been returned, nothing touches that row's pages. Once the token
    at position p has been returned, nothing touches pages wholly behind p's window. A draft
    model is the exception: it catches up with a step's tokens after they have been returned.
    """

    @property
    def max_columns(self) -> int:
        """The most positions in a step, over all rows and their drafts."""

    def resume(self, rows: Sequence[Row]) -> None:
        """Start on a new batch. Copies the tables, counts and history. Only while parked."""

    def grant(self, row: int, pages: PageTables) -> None:
        """Append pages to a row's tables without parking. The batch waits for a row without one."""

    def allow(self, row: int, mask: Mask) -> None:
        """Copy the mask of a masked row's next token: after `resume`, and after each of its tokens.

        The batch waits for it, but `park` does not.
        """

    def limit_draft(self, row: int, tokens: int) -> None:
        """Set the longest draft of later steps. It starts at 0.

        Drafts change only how soon tokens come, never which tokens.
        """

    def poll(self, timeout: float) -> Emitted:
        """Return as soon as there are tokens, or after `timeout` seconds. Raises DeviceFault."""

    def park(self) -> Emitted:
        """Stop at a step boundary with the GPU idle, and return the tokens not yet polled."""

    def close(self) -> None: ...
