"""Corrections to SGLang's chat routes, and the installation of North's handlers."""

from typing import Any

from sglang.srt.entrypoints.openai import serving_chat, serving_responses, serving_tokenize
from sglang.srt.entrypoints.openai.protocol import ResponsesRequest

from mk_frontend.chat.north import PARSER_NAME
from mk_frontend.sglang_compat.north_chat import NorthChat, NorthResponses

_has_parser = serving_chat.OpenAIServingChat._tool_call_parsing_active
_with_headroom = ResponsesRequest.to_sampling_params


def install_chat_routes(reasoning_parser: str | None) -> None:
    """Before the HTTP server starts, which is when SGLang looks these classes up."""
    serving_chat.OpenAIServingChat._tool_call_parsing_active = _parses_calls
    ResponsesRequest.to_sampling_params = _without_headroom
    if reasoning_parser == PARSER_NAME:
        bases = (NorthResponses, serving_responses.OpenAIServingResponses)
        serving_responses.OpenAIServingResponses = type("Responses", bases, {})
        serving_chat.OpenAIServingChat = serving_tokenize.OpenAIServingChat = NorthChat


def _parses_calls(self: Any, request: Any) -> bool:
    """SGLang holds a forced call to a JSON list, but reads that list only if a parser is set."""
    if self.tool_call_parser:
        return _has_parser(self, request)
    return bool(request.tools) and request.tool_choice not in ("auto", "none", None)


def _without_headroom(request: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """On /v1/responses, SGLang stops two tokens short of max_output_tokens."""
    sampling: dict[str, Any] = _with_headroom(request, *args, **kwargs)
    if (limit := request.max_output_tokens) is None:
        return sampling
    if limit < 1:
        raise ValueError(f"max_output_tokens must be at least 1, not {limit}.")
    return sampling | {"max_new_tokens": limit}
