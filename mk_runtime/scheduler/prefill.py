"""Runs one chunk of prefill, made of slices of several requests."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from mk_frontend.messages import Logprob
from mk_runtime.cache.block_tables import BlockTable
from mk_runtime.cache.groups import FULL
from mk_runtime.cache.pools import KvPools
from mk_runtime.forward.batch import Chunk
from mk_runtime.forward.model import Forward
from mk_runtime.sampling.logits_processors import process_logits
from mk_runtime.sampling.logprobs import score_tokens
from mk_runtime.sampling.params import Sampled, Sampling
from mk_runtime.sampling.sampler import sample
from mk_runtime.sampling.upload import upload
from mk_runtime.scheduler.request import Request
from mk_runtime.speculative.draft_model import DraftModel


@dataclass(frozen=True)
class PrefillSlice:
    request: Request
    start: int
    end: int
    is_last: bool

    def chunk(self) -> Chunk:
        tokens = self.request.tokens[self.start : self.end]
        unscored = self.request.unscored
        scores_prompt = bool(unscored) and unscored.start <= self.end
        table = self.request.table
        return Chunk(tokens, self.start, table.pages, not scores_prompt, table.state)


class Prefiller:
    """Only while the decoder is parked."""

    def __init__(
        self, forward: Forward, pools: KvPools, draft_model: DraftModel | None = None
    ) -> None:
        self._forward = forward
        self._pools = pools
        self._draft_model = draft_model

    def run(self, slices: Sequence[PrefillSlice], halfway: Callable[[], None] | None) -> None:
        """Write the slices' KV, and give each request its logprobs and, at the end, a token."""
        chunks = [part.chunk() for part in slices]
        if self._draft_model:  # It needs every token's hidden state.
            chunks = [replace(chunk, only_last=False) for chunk in chunks]
        hidden = self._forward.hidden(chunks, halfway=halfway)
        if self._draft_model:
            self._draft_model.follow(chunks, hidden.split([len(each.tokens) for each in chunks]))
        ends = list(accumulate(chunk.output_rows for chunk in chunks))
        logits = self._forward.logits(hidden[upload(ends, hidden.device) - 1])
        for part, its_logits in zip(slices, logits, strict=True):
            if part.is_last:
                process_logits(its_logits, part.request.penalties, part.request.mask, part.end)
        # Earlier slices draw a token too, since a NaN there shows that their KV is not finite.
        drawn = sample(
            logits,
            [part.request.sampling if part.is_last else Sampling() for part in slices],
            [part.end for part in slices],
        )
        for part, chunk, end, sampled in zip(slices, chunks, ends, drawn, strict=True):
            self._deliver(part, hidden[end - chunk.output_rows : end], sampled)

    def zero_pages(self, table: BlockTable) -> None:
        """Attention multiplies masked values by 0, so a NaN would reach the page's next owner."""
        if self._pools.last_hidden is not None:
            self._pools.last_hidden[table.own(FULL)] = 0
        for group, pool in enumerate(self._pools.tensors):
            pool.view(torch.uint8)[:, :, table.own(group)] = 0
            if pool.is_cuda:  # Their next owner may be a copy from the host, on another stream.
                torch.cuda.current_stream().synchronize()

    def _deliver(self, part: PrefillSlice, hidden: Tensor, sampled: Sampled) -> None:
        request = part.request
        scored = self._score(part, hidden)
        if math.isnan(sampled.logprob) or any(math.isnan(each.logprob) for each in scored):
            request.fail_non_finite()
            return
        request.prompt_logprobs += scored
        if part.is_last:
            request.accept(sampled)

    def _score(self, part: PrefillSlice, hidden: Tensor) -> list[Logprob]:
        """The row at a position scores the token after it."""
        request = part.request
        first, stop = request.unscored.start, min(request.unscored.stop, part.end + 1)
        if first >= stop:
            return []
        rows = hidden[first - 1 - part.start : stop - 1 - part.start]
        tokens = request.tokens[first:stop].tolist()
        top, scored = request.params.top_logprobs, request.params.scored_tokens
        return score_tokens(self._forward.logits, rows, tokens, top, scored)
