"""Moves tokenising off the event loop, where a long text would stall every stream."""

import asyncio
import functools
from typing import Any

from sglang.srt.entrypoints.openai.serving_tokenize import (
    OpenAIServingDetokenize,
    OpenAIServingTokenize,
)

from mk_frontend.http import validation


@functools.cache
def install() -> None:
    for kind, check in [
        (OpenAIServingTokenize, validation.check_tokenize),
        (OpenAIServingDetokenize, validation.check_detokenize),
    ]:
        kind._handle_non_streaming_request = _checked(kind._handle_non_streaming_request, check)


def in_a_thread(method: Any) -> Any:
    """For a coroutine that awaits nothing."""

    async def moved(*args: Any, **kwargs: Any) -> Any:
        return await asyncio.to_thread(lambda: asyncio.run(method(*args, **kwargs)))

    return moved


def _checked(handle: Any, check: Any) -> Any:
    async def checked(self: Any, request: Any, *args: Any) -> Any:
        check(request, self.tokenizer_manager)
        return await handle(self, request, *args)

    return in_a_thread(checked)
