"""Requests that wait for their grammar. The scheduler hears of each only once it has compiled."""

import logging
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from sglang.srt.sampling.sampling_params import get_request_reasoning_in_grammar

from mk_frontend.grammar.compiler import GrammarCompiler, Source
from mk_frontend.grammar.matcher import GrammarConstraint
from mk_frontend.grammar.sandbox import JobFailed
from mk_frontend.grammar.thinking import Thinking, ThinkingMarkers
from mk_frontend.messages import Failed, Generate, Output, Rejected

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Waiting:
    request: Generate
    parameter: str
    thinking: Thinking
    grammar: Future


class GrammarQueue:
    def __init__(self, compiler: GrammarCompiler | None, markers: ThinkingMarkers) -> None:
        self._compiler = compiler
        self._markers = markers
        self._waiting: dict[str, _Waiting] = {}
        self._waiting_for: dict[Future, dict[str, None]] = {}
        self._compiled: deque[Future] = deque()
        """Filled by the compiler's threads, so that no turn of the loop looks at every request."""

    def __len__(self) -> int:
        return len(self._waiting)

    def hold(self, request: Generate, message: Any) -> bool:
        """Whether the `TokenizedGenerateReqInput` has a grammar, and so must wait here."""
        sampling = message.sampling_params
        if (source := Source.of(sampling)) is None:
            return False
        covers_thinking = sampling.ebnf_full_assistant or get_request_reasoning_in_grammar(
            sampling.custom_params
        )
        waits = message.require_reasoning and not covers_thinking
        thinking = self._markers.follow(message) if waits else Thinking()
        grammar = self._compile(source)
        self._waiting[request.id] = _Waiting(request, source.parameter, thinking, grammar)
        if grammar not in self._waiting_for:
            grammar.add_done_callback(self._compiled.append)
        self._waiting_for.setdefault(grammar, {})[request.id] = None
        return True

    def drop(self, request_id: str) -> bool:
        if (waiting := self._waiting.pop(request_id, None)) is None:
            return False
        others = self._waiting_for[waiting.grammar]
        del others[request_id]
        if not others:
            del self._waiting_for[waiting.grammar]
            waiting.grammar.cancel()  # Nobody else needs it, and others wait for its thread.
        return True

    def take_compiled(self) -> list[Generate | Output]:
        """Each request that can start now, or the output that refuses it."""
        done: list[str] = []
        while self._compiled:
            done += self._waiting_for.pop(self._compiled.popleft(), ())
        return [_constrain(self._waiting.pop(id)) for id in done]

    def _compile(self, source: Source) -> Future:
        if self._compiler is not None:
            return self._compiler.compile(source)
        refused: Future = Future()
        refused.set_exception(JobFailed("this server has no tokenizer that xgrammar can use"))
        return refused


def _constrain(waiting: _Waiting) -> Generate | Output:
    request = waiting.request
    try:
        constraint = GrammarConstraint(waiting.grammar.result(), waiting.thinking, request)
        finish = constraint.start()
    except JobFailed as error:
        return Output(
            request.id, finish=Rejected(f"Cannot compile the {waiting.parameter}: {error}")
        )
    except Exception as error:  # xgrammar's, which concerns this request alone
        logger.exception("The grammar of request %r could not start.", request.id)
        finish = Failed.to_start(error)
    if finish:
        return Output(request.id, finish=finish)
    # The constraint enforces min_new_tokens from here on.
    return replace(request, constraint=constraint, min_new_tokens=0)
