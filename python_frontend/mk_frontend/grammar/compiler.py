"""Compiles grammars with SGLang's xgrammar back end, away from the scheduler's loop."""

import logging
import math
import re
import threading
from collections import OrderedDict
from collections.abc import Collection
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from sglang.srt.constrained.xgrammar_backend import TokenizerNotSupportedError
from xgrammar import CompiledGrammar

from mk_frontend.grammar.sandbox import Job, JobFailed, Sandbox
from mk_frontend.limits import GRAMMAR_PARAMETERS
from mk_frontend.sglang_compat.grammar_backend import GrammarBackend

logger = logging.getLogger(__name__)

COMPILE_SECONDS = 30
COMPILE_BYTES = 4 * 2**30
COMPILES_AT_ONCE = 4
"""Of quick ones, and again of slow ones."""
QUICK_SECONDS = 1
CACHED_GRAMMARS = 64
LONGEST_MESSAGE = 500


class Source(NamedTuple):
    parameter: str
    text: str

    @staticmethod
    def of(sampling: Any) -> "Source | None":
        given = (Source(name, getattr(sampling, name)) for name in GRAMMAR_PARAMETERS)
        return next((source for source in given if source.text), None)


class GrammarCompiler:
    """xgrammar cannot be interrupted, and some grammars crash it, so it runs in a sandbox.

    A compile that turns out slow moves to a second pool, so that quick ones never wait for it.
    """

    def __init__(self, tokenizer: Any, vocab_size: int, end_tokens: Collection[int]) -> None:
        self._backend = GrammarBackend(tokenizer, vocab_size, sorted(end_tokens) or None)
        self._sandbox = Sandbox(self._compile_to_text, COMPILE_SECONDS, COMPILE_BYTES)
        self._quick = ThreadPoolExecutor(COMPILES_AT_ONCE, "grammar")
        self._slow = ThreadPoolExecutor(COMPILES_AT_ONCE, "slow-grammar")
        self._slow_compiles: set[Future[None]] = set()
        self._moving = threading.Lock()
        self._recent: OrderedDict[Source, Future[CompiledGrammar]] = OrderedDict()

    @staticmethod
    def of(tokenizer: Any, model_config: Any) -> "GrammarCompiler | None":
        if tokenizer is None:
            return None
        size = model_config.vocab_size
        ends = {*(model_config.hf_eos_token_id or ()), tokenizer.eos_token_id}
        try:
            return GrammarCompiler(
                tokenizer, size, [t for t in ends if t is not None and 0 <= t < size]
            )
        except TokenizerNotSupportedError as error:
            logger.warning("Requests for structured output will be refused: %s", error)
            return None

    def compile(self, source: Source) -> Future[CompiledGrammar]:
        """Returns at once. The future may raise JobFailed. Cancelling it kills the compile."""
        future = self._recent.pop(source, None)
        if future is None or future.cancelled() or (future.done() and future.exception()):
            future = Future()
            self._quick.submit(self._run, future, source, QUICK_SECONDS)
        self._recent[source] = future
        if len(self._recent) > CACHED_GRAMMARS:
            self._recent.popitem(last=False)
        return future

    def _run(self, future: Future, source: Source, seconds: float, job: Job | None = None) -> None:
        with suppress(InvalidStateError):  # The future was cancelled at the last moment.
            try:
                if job is None and future.cancelled():
                    return
                job = job or self._sandbox.start(source)
                if not job.wait(seconds, future.cancelled):
                    self._move_to_slow_pool(future, source, job)
                elif future.cancelled():
                    job.kill()
                else:
                    future.set_result(self._backend.load(job.result()))
            except Exception as error:
                future.set_exception(JobFailed(_brief(str(error) or type(error).__name__)))

    def _move_to_slow_pool(self, future: Future, source: Source, job: Job) -> None:
        with self._moving:
            has_room = len(self._slow_compiles) < COMPILES_AT_ONCE
            if not has_room:
                job.kill()  # It begins again when its turn comes.
            slow = self._slow.submit(self._run, future, source, math.inf, job if has_room else None)
            self._slow_compiles.add(slow)
            slow.add_done_callback(self._slow_compiles.discard)

    def _compile_to_text(self, source: Source) -> str:
        logging.disable()  # The back end would log the client's whole grammar.
        return self._backend.compile_to_text(*source)


def _brief(message: str) -> str:
    """On one line, for the log, and without the time and the line of xgrammar's source."""
    return " ".join(re.sub(r"\[[\d:]+\] \S+:\d+: ", "", message).split())[:LONGEST_MESSAGE]
