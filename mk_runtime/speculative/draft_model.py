"""A draft model on the layer-by-layer forward pass: for prefill, and for the eager back end.

Its entry for position t is made from token t and the target's hidden state at t - 1. So a page
depends on no later token, and position 0 has no entry. csrc/sampler/draft_model.cuh is the
megakernel's side.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mk_runtime.cache.groups import FULL
from mk_runtime.cache.pools import KvPools
from mk_runtime.forward import batch
from mk_runtime.forward.model import Chunk, Forward
from mk_runtime.models.drafts.weights import DraftWeights
from mk_runtime.sampling.params import Sampling
from mk_runtime.sampling.sampler import sample
from mk_runtime.sampling.upload import upload
from mk_runtime.sizes import PAGE_TOKENS, pages_for


class DraftModel:
    """It keeps nothing between calls but what the pages hold."""

    def __init__(self, weights: DraftWeights, pools: KvPools, *, plain: bool = False) -> None:
        assert pools.last_hidden is not None
        self.weights, self.pools = weights, pools
        self.forward = Forward(pools.spec, weights.model, pools, plain=plain)
        self._last_hidden = pools.last_hidden

    @torch.no_grad()
    def follow(self, chunks: Sequence[Chunk], hidden: Sequence[Tensor]) -> None:
        """Write the entries of accepted tokens, given the target's hidden states at each."""
        entries, before = [], []
        for chunk, states, first in zip(chunks, hidden, self._hidden_before(chunks), strict=True):
            skipped = int(chunk.start == 0)
            if tokens := chunk.tokens[skipped:]:
                entries.append(Chunk(tokens, chunk.start + skipped, chunk.pages))
                before += [first[None][skipped:], states[:-1]]
            self._keep_last_hidden(chunk, states)
        if entries:
            inputs = self._join(entries, torch.cat(before))
            self.forward.hidden(entries, inputs=inputs, kv_only=True)

    @torch.no_grad()
    def guess(
        self, chunks: Sequence[Chunk], samplings: Sequence[Sampling], counts: Sequence[int]
    ) -> list[list[int]]:
        """That many tokens after each chunk, which is the one token that the target sees next.

        They are drawn with the noise that the target will use, so that the two agree wherever
        their distributions do, at any temperature.
        """
        guesses: list[list[int]] = [[] for _ in chunks]
        rows, hidden = list(range(len(chunks))), self._hidden_before(chunks)
        while rows:
            hidden = self.forward.hidden(chunks, inputs=self._join(chunks, hidden))
            logits, ends = self.forward.logits(hidden), [chunk.end for chunk in chunks]
            drawn = sample(logits, [samplings[row] for row in rows], ends)
            for row, sampled in zip(rows, drawn, strict=True):
                guesses[row].append(sampled.token)
            going_on = [i for i, row in enumerate(rows) if len(guesses[row]) < counts[row]]
            chunks = [Chunk([drawn[i].token], ends[i], chunks[i].pages) for i in going_on]
            rows, hidden = [rows[i] for i in going_on], hidden[going_on]
        return guesses

    def _join(self, chunks: Sequence[Chunk], hidden_before: Tensor) -> Tensor:
        tokens = batch.token_ids(chunks, self.forward.device)
        both = [F.embedding(tokens, self.weights.model.embedding), hidden_before]
        if (norms := self.weights.input_norms) is not None:
            both = [*map(self.forward.norm, both, norms)]
        return self.weights.projection.linear(torch.cat(both, 1))

    def _hidden_before(self, chunks: Sequence[Chunk]) -> Tensor:
        pages = [chunk.pages[FULL][max(chunk.start - 1, 0) // PAGE_TOKENS] for chunk in chunks]
        return self._last_hidden[upload(pages, self.forward.device)]

    def _keep_last_hidden(self, chunk: Chunk, states: Tensor) -> None:
        entries = range(chunk.start // PAGE_TOKENS, pages_for(chunk.end))
        rows = [min((entry + 1) * PAGE_TOKENS, chunk.end) - 1 - chunk.start for entry in entries]
        pages = chunk.pages[FULL][entries.start : entries.stop]
        self._last_hidden[upload(pages, states.device)] = states[upload(rows, states.device)]
