"""SGLang's tokenizer manager, with corrections to what it reports: health, metrics and logprobs."""

import copy
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from sglang.srt.managers import tokenizer_manager
from sglang.srt.managers.tokenizer_manager import ServerStatus, TokenizerManager

from mk_frontend.tokenizer import decode


class ReportingManager(TokenizerManager):
    server_status: ServerStatus

    def init_tokenizer_and_processor(self) -> None:
        super().init_tokenizer_and_processor()
        if self.tokenizer is not None:
            each = [[token] for token in range(self.model_config.vocab_size)]
            self._token_texts = decode(self.tokenizer, each, skip_special_tokens=False)

    def detokenize_logprob_tokens(
        self, logprobs: Sequence[float], ids: Sequence[int], with_text: bool
    ) -> list[tuple[float, int, str | None]]:
        """SGLang decodes each token anew, on the event loop."""
        texts = [self._token_texts[token] for token in ids] if with_text else [None] * len(ids)
        return list(zip(logprobs, ids, texts, strict=False))

    def report_drafts(self, draft_tokens: int | None) -> None:
        """Given these two settings in `ServerArgs`, SGLang would prepare a drafter of its own."""
        settings = SimpleNamespace(
            speculative_algorithm=bool(draft_tokens), speculative_num_draft_tokens=draft_tokens
        )
        tokenizer_manager.get_spec = lambda: settings

    def collect_metrics(self, state: Any, outputs: Any, index: int) -> None:
        """Counts all cached tokens under one label, whichever tier they came from."""
        if state.finished:
            outputs = copy.copy(outputs)
            outputs.cached_tokens_details = None
        super().collect_metrics(state, outputs, index)

    def mark_ready(self) -> None:
        self.server_status = ServerStatus.Up

    async def continue_generation(self, obj: Any) -> None:
        await super().continue_generation(obj)
        self._forget_failed_probe()

    async def _handle_batch_output(self, outputs: Any) -> None:
        self._forget_failed_probe()
        await super()._handle_batch_output(outputs)

    def _forget_failed_probe(self) -> None:
        """After a health probe times out, SGLang fails /ready until another probe succeeds."""
        if self.server_status is ServerStatus.UnHealthy:
            self.mark_ready()
