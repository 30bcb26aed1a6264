"""Moves tokenising off the event loop, where a long cold prompt would stall every stream.

SGLang does this for /v1/chat/completions, but not for /v1/responses, /v1/messages and /tokenize.
"""

import asyncio
import copy
import functools
from typing import Any

from sglang.srt.entrypoints.anthropic.serving import AnthropicServing
from sglang.srt.entrypoints.openai.serving_responses import OpenAIServingResponses
from sglang.srt.entrypoints.openai.serving_tokenize import (
    OpenAIServingDetokenize,
    OpenAIServingTokenize,
)

from mk_frontend.http import validation


@functools.cache
def install() -> None:
    OpenAIServingResponses._make_request = in_a_thread(OpenAIServingResponses._make_request)
    AnthropicServing.handle_count_tokens = in_a_thread(AnthropicServing.handle_count_tokens)
    for name in ("_handle_streaming", "_handle_non_streaming"):
        setattr(AnthropicServing, name, _tokenising_first(getattr(AnthropicServing, name)))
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


def _tokenising_first(handle: Any) -> Any:
    """`handle` then runs on a copy of its object, which has the result, or the error, at hand."""

    async def moved(self: Any, chat_request: Any, request: Any, raw_request: Any) -> Any:
        chat = self.openai_serving_chat
        if not chat._validate_request(chat_request):
            convert = asyncio.to_thread(
                chat._convert_to_internal_request, chat_request, raw_request
            )
            (converted,), _ = await asyncio.wait([asyncio.create_task(convert)])
            self = copy.copy(self)
            self.openai_serving_chat = copy.copy(chat)
            self.openai_serving_chat._convert_to_internal_request = lambda *_: converted.result()
        return await handle(self, chat_request, request, raw_request)

    return moved
