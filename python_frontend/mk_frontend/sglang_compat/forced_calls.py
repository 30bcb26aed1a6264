"""`tool_choice` required or named, for a model that has no tool-call parser.

SGLang holds such an answer to a JSON list of calls, but reads that list only if a parser is set.
"""

import functools
from typing import Any

from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat


@functools.cache
def install() -> None:
    has_parser = OpenAIServingChat._tool_call_parsing_active

    def is_active(self: Any, request: Any) -> bool:
        if self.tool_call_parser:
            return has_parser(self, request)
        return bool(request.tools) and request.tool_choice not in ("auto", "none", None)

    OpenAIServingChat._tool_call_parsing_active = is_active
