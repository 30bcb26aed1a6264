"""Holds one request's output to its grammar."""

import time

import numpy as np
from numpy.typing import NDArray
from xgrammar import CompiledGrammar, GrammarMatcher

from mk_frontend.grammar.thinking import Thinking
from mk_frontend.messages import Failed, Finish, Generate, Rejected, Stopped

# Every row of the batch waits for a mask. Most take microseconds.
MOST_SECONDS_A_MASK = 1.0


class GrammarConstraint:
    """Implements `messages.Constraint`. The grammar starts when the thinking is over."""

    def __init__(self, grammar: CompiledGrammar, thinking: Thinking, params: Generate) -> None:
        self.mask: NDArray[np.int32] | None = None
        self._matcher = GrammarMatcher(grammar)
        self._thinking = thinking
        self._words = np.empty((1, -(-grammar.tokenizer_info.vocab_size // 32)), np.int32)
        self._suppressed_tokens = params.suppressed_tokens
        self._suppressed_for = params.min_new_tokens

    def start(self) -> Finish | None:
        return self._find_mask()

    def accept(self, token: int) -> Finish | None:
        self._suppressed_for -= 1
        if not self._thinking.is_over:
            self._thinking.feed(token)
        elif not self._matcher.accept_token(token):
            return Failed(f"The grammar refused token {token}, which its mask allowed.")
        elif self._matcher.is_terminated():
            return Stopped(token)
        return self._find_mask()

    def _find_mask(self) -> Finish | None:
        self.mask = None
        if self._thinking.is_over:
            began = time.thread_time()
            self._matcher.fill_next_token_bitmask(self._words)
            self.mask = self._words[0]
            if time.thread_time() - began > MOST_SECONDS_A_MASK:
                return Rejected(f"The grammar took over {MOST_SECONDS_A_MASK:g} s for one token.")
            if not self.mask.any():
                return Rejected("The grammar allows no token of this model at this point.")
        if self._suppressed_for > 0:
            self._hold_back_stops()
        return None

    def _hold_back_stops(self) -> None:
        """Masks the stop tokens for min_new_tokens, unless the grammar allows nothing else."""
        mask = np.full_like(self._words[0], -1) if self.mask is None else self.mask.copy()
        for token in self._suppressed_tokens:
            mask.view(np.uint32)[token // 32] &= ~np.uint32(1 << token % 32)
        if mask.any():
            self.mask = mask
