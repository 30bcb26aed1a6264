"""Compiles grammars with SGLang's xgrammar back end, away from the scheduler's loop."""

import logging
import re
from collections import OrderedDict
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from sglang.srt.constrained.xgrammar_backend import TokenizerNotSupportedError
from xgrammar import CompiledGrammar

from mk_frontend.grammar.sandbox import JobFailed, Sandbox
from mk_frontend.limits import GRAMMAR_PARAMETERS
from mk_frontend.sglang_compat.grammar_backend import GrammarBackend

logger = logging.getLogger(__name__)

COMPILE_SECONDS = 30
COMPILE_BYTES = 4 * 2**30
COMPILES_AT_ONCE = 4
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
    """xgrammar cannot be interrupted, and some grammars crash it, so it runs in a sandbox."""

    def __init__(self, tokenizer: Any, vocab_size: int, end_tokens: Collection[int]) -> None:
        self._backend = GrammarBackend(tokenizer, vocab_size, sorted(end_tokens) or None)
        self._sandbox = Sandbox(self._compile_to_text, COMPILE_SECONDS, COMPILE_BYTES)
        self._threads = ThreadPoolExecutor(COMPILES_AT_ONCE, "grammar")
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
        """Returns at once. The future may raise JobFailed."""
        future = self._recent.pop(source, None)
        if future is None or future.cancelled() or (future.done() and future.exception()):
            future = self._threads.submit(self._compile_in_sandbox, source)
        self._recent[source] = future
        if len(self._recent) > CACHED_GRAMMARS:
            self._recent.popitem(last=False)
        return future

    def _compile_in_sandbox(self, source: Source) -> CompiledGrammar:
        try:
            return self._backend.load(self._sandbox.run(source))
        except Exception as error:
            raise JobFailed(_brief(str(error))) from error

    def _compile_to_text(self, source: Source) -> str:
        logging.disable()  # The back end would log the client's whole grammar.
        return self._backend.compile_to_text(*source)


def _brief(message: str) -> str:
    """On one line, for the log, and without the time and the line of xgrammar's source."""
    return " ".join(re.sub(r"\[[\d:]+\] \S+:\d+: ", "", message).split())[:LONGEST_MESSAGE]
