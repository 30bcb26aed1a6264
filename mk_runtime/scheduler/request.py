"""One open request: its tokens, when it ends, and what its client has yet to be told."""

import math
from array import array
from collections.abc import Callable, Sequence
from itertools import pairwise

from mk_frontend.messages import (
    Failed,
    Finish,
    Generate,
    Logprob,
    Output,
    ReachedLength,
    Rejected,
    Stopped,
)
from mk_runtime.cache.block_tables import BlockTable, History
from mk_runtime.sampling.params import Mask, Penalties, Sampled, Sampling
from mk_runtime.scheduler.stop_patterns import StopPatterns
from mk_runtime.scheduler.stop_strings import StopStrings
from mk_runtime.sizes import MAX_POSITIONS
from mk_runtime.speculative.lengths import DraftStats

Detokenize = Callable[[Sequence[int], bool], str]


class Request:
    """Waits without pages, gets a block table on admission, is prefilled, and then decodes.

    While it decodes, every token but the last has its KV in place. Preemption takes only its
    pages: the request waits again, and its prompt and output so far are prefilled as one.
    """

    table: BlockTable

    def __init__(
        self, params: Generate, max_context: int, text: Detokenize, number: int, arrival: float
    ) -> None:
        self.params = params
        self.number = number
        """Its place in the order of arrival."""
        self.arrival = arrival
        self.history = History(
            array("q", params.prompt), params.cache_namespace, params.system_tokens
        )
        self.tokens = self.history.tokens
        self.final_length = min(len(self.tokens) + params.max_new_tokens, max_context)
        self.sampling = Sampling(
            params.temperature,
            params.top_p,
            params.top_k,
            params.min_p,
            params.seed,
            params.top_logprobs,
            params.scored_tokens,
        )
        self.penalties = _penalties(params)
        self.draft_stats = DraftStats()
        self._by_draft_index = [0] * (MAX_POSITIONS + 1)
        """How many of its tokens were the first of their forward pass, the second, and so on."""
        self.prompt_logprobs: list[Logprob] = []
        self.cached_tokens = 0
        self.restored_tokens = 0
        """Those of `cached_tokens` that came from host memory."""
        self.retractions = 0
        self.finish: Finish | None = None
        self.non_finite = False
        """Its own pages may hold values that are not finite."""

        self._logprobs: list[Logprob] = []
        self._sent = 0
        self._stops = None
        if stops := [stop for stop in params.stop_strings if stop]:
            self._stops = StopStrings(
                stops, self.tokens, lambda tokens: text(tokens, params.skip_special_tokens)
            )
        self._patterns = None
        if params.stop_patterns:
            self._patterns = StopPatterns(
                params.stop_patterns, self.tokens, lambda tokens: text(tokens, False)
            )

    @property
    def steps(self) -> int:
        return self._by_draft_index[0]

    @property
    def unscored(self) -> range:
        """The prompt positions whose logprobs are still wanted."""
        first = self.params.prompt_logprobs_from
        if first is None:
            return range(0)
        return range(first + len(self.prompt_logprobs), self.history.prompt_length)

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache. Any token whose logits we need may not."""
        return (self.unscored.start if self.unscored else len(self.tokens)) - 1

    @property
    def unfilled(self) -> int:
        return len(self.tokens) - self.table.filled

    @property
    def mask(self) -> Mask:
        return self.params.constraint.mask if self.params.constraint else None

    def accept(self, sampled: Sampled) -> None:
        """Take the next token. Those that come after a stop string or an abort are dropped."""
        if math.isnan(sampled.logprob):
            self.fail_non_finite()
        if self.finish is not None:
            return
        if len(self.tokens) < self.final_length:
            self.tokens.append(sampled.token)
            self._by_draft_index[sampled.draft_index] += 1
            if self.params.logprobs:
                self._logprobs.append(Logprob(sampled.logprob, sampled.top, sampled.scores))
            if self.penalties:
                self.penalties.count(sampled.token)
            self.finish = self._stop_at(sampled.token)
        if self.finish is None and len(self.tokens) == self.final_length:
            self.finish = ReachedLength()

    def fail_non_finite(self) -> None:
        self.non_finite = True
        self.finish = self.finish or Failed("The model's logits for this request were not finite.")

    def take_output(self) -> Output | None:
        """What can be sent now and has not been."""
        start = self.history.prompt_length
        ready = len(self.tokens) - start
        if self.finish is None:
            if self._stops:
                ready = self._stops.safe_tokens
            if ready == self._sent:
                return None
        sent, self._sent = self._sent, ready
        return Output(
            self.params.id,
            self.tokens[start + sent : start + ready].tolist(),
            self._logprobs[sent:ready],
            () if sent or self.unscored else self.prompt_logprobs,
            self.cached_tokens,
            self.retractions,
            self.finish,
            self.restored_tokens,
            self._accepted_drafts() if self.finish else (),
        )

    def _accepted_drafts(self) -> list[int]:
        reached = [self.steps - 1, *self._by_draft_index[1:]]  # The first pass was the prefill.
        return [count - further for count, further in pairwise(reached) if count > 0]

    def _stop_at(self, token: int) -> Finish | None:
        if token in self.params.stop_tokens:
            return Stopped(token)
        if self._stops and (stop := self._stops.feed(token)):
            return Stopped(stop)
        try:
            if self._patterns and (pattern := self._patterns.feed(token)):
                return Stopped(pattern)
        except TimeoutError:
            return Rejected("stop_regex takes too long to search for in this output.")
        return self.params.constraint.accept(token) if self.params.constraint else None


def _penalties(params: Generate) -> Penalties | None:
    penalties = Penalties(
        params.frequency_penalty,
        params.presence_penalty,
        params.repetition_penalty,
        params.logit_bias,
        params.suppressed_tokens,
        suppressed_until=len(params.prompt) + params.min_new_tokens,
    )
    return penalties if penalties.penalizes or params.logit_bias or params.min_new_tokens else None
