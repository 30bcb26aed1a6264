"""Follows a model's output to the end of its thinking."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sglang.srt.parser.reasoning_parser import ReasoningParser
from sglang.srt.sampling.sampling_params import get_request_reasoning_end_token_ids


class Thinking:
    """Lasts up to and including the tokens `end`, provided that the output opens with `start`."""

    def __init__(self, end: Sequence[int] = (), start: Sequence[int] = ()) -> None:
        self.is_over = not end
        self._start = start
        self._end = deque(end)
        self._last: deque[int] = deque(maxlen=len(end))
        self._seen = 0

    @property
    def tokens(self) -> int:
        return self._seen if self._seen >= len(self._start) else 0

    def feed(self, token: int) -> None:
        if self.is_over:
            return
        if self._seen < len(self._start) and token != self._start[self._seen]:
            self.is_over = True
            return
        self._seen += 1
        if self._seen > len(self._start):
            self._last.append(token)
            self.is_over = self._last == self._end


@dataclass(frozen=True)
class ThinkingMarkers:
    """The tokens of a reasoning parser. Without one, nothing counts as thinking."""

    end: Sequence[int] = ()
    start: Sequence[int] = ()
    """Only for a model that may begin to think unasked."""
    other_ends: Sequence[Sequence[int]] = ()
    """Other end markers, of which a request may choose one."""

    @staticmethod
    def of(parser: str | None, tokenizer: Any) -> "ThinkingMarkers":
        if not parser or tokenizer is None:
            return ThinkingMarkers()
        detector = ReasoningParser(parser, stream_reasoning=False, tokenizer=tokenizer).detector
        others = getattr(detector, "request_selectable_think_end_tokens", ())
        return ThinkingMarkers(
            detector.get_think_end_token_ids(tokenizer),
            detector.get_self_opened_think_start_token_ids(tokenizer) or (),
            [tokenizer.encode(end, add_special_tokens=False) for end in others],
        )

    def follow(self, message: Any) -> Thinking:
        """For the output of a `TokenizedGenerateReqInput`."""
        if not message.require_reasoning:
            return Thinking(self.end, self.start) if self.start else Thinking()
        chosen = get_request_reasoning_end_token_ids(
            message.sampling_params.custom_params, allowed_sequences=self.other_ends
        )
        return Thinking(chosen or self.end)
