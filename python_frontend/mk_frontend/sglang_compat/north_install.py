"""Puts North's parsers and chat handlers where SGLang looks for its own."""

import contextlib

from sglang.srt.entrypoints.openai import serving_chat, serving_tokenize

from mk_frontend.sglang_compat.north_chat import NorthChat, NorthResponses


def install_chat_handlers() -> None:
    """Before the HTTP server starts, which is when SGLang looks these classes up."""
    # SGLang serves without /v1/responses if it cannot import this, and says so.
    with contextlib.suppress(ImportError):
        from sglang.srt.entrypoints.openai import serving_responses

        bases = (NorthResponses, serving_responses.OpenAIServingResponses)
        serving_responses.OpenAIServingResponses = type("Responses", bases, {})
    serving_chat.OpenAIServingChat = serving_tokenize.OpenAIServingChat = NorthChat
