"""What SGLang's chat handlers must know about North's template."""

import json
from typing import Any

from sglang.srt.entrypoints.openai.serving_chat import (
    OpenAIServingChat,
    parse_tool_call_arguments,
)

from mk_frontend.chat.north.markers import Marker

# North's own switch, and the two that clients use for other models.
_THINKING_SWITCHES = ("reasoning", "enable_thinking", "thinking")


class NorthChat(OpenAIServingChat):
    """Behind all three chat routes. The template, the parser and the grammar all learn from
    `_get_reasoning_from_request` whether the model thinks."""

    def _get_reasoning_from_request(self, request: Any) -> bool:
        if request.continue_final_message and request.messages[-1].role == "assistant":
            return False
        switches = request.chat_template_kwargs or {}
        for name in _THINKING_SWITCHES:
            if switches.get(name) is not None:
                return bool(switches[name])
        if isinstance(request.thinking, dict) and request.thinking.get("type") == "disabled":
            return False
        return switches.get("reasoning_effort", request.reasoning_effort) != "none"

    def apply_reasoning_enabled(self, request: Any, enabled: bool) -> None:
        _tell_template(request, reasoning=enabled)

    def supports_native_reasoning_history(self) -> bool:
        return True

    def _patch_reasoning_skip_special_tokens(self, request: Any) -> None:
        if request.separate_reasoning:
            request.skip_special_tokens = False

    def _apply_jinja_template(self, request: Any, tools: Any, is_multimodal: bool) -> Any:
        _tell_template(request, reasoning=self._get_reasoning_from_request(request))
        if (wanted := request.response_format) is not None:
            _describe_json(request, wanted.type, getattr(wanted, "json_schema", None))
        for tool in tools or ():  # The template would print None.
            tool["function"]["description"] = tool["function"]["description"] or ""
        for message in request.messages:
            if message.role == "developer":  # The template would drop it.
                message.role = "system"
            for call in getattr(message, "tool_calls", None) or ():
                # A call that was cut off must not make the rest of its conversation a 400.
                if _is_broken(call.function.arguments):
                    call.function.arguments = "{}"
        return super()._apply_jinja_template(request, tools, is_multimodal)

    def _append_assistant_prefix_to_prompt_ids(self, prompt_ids: Any, assistant_prefix: str) -> Any:
        opened = Marker.START_TEXT.value + assistant_prefix
        return super()._append_assistant_prefix_to_prompt_ids(prompt_ids, opened)

    def _process_tool_calls(self, text: str, tools: Any, finish_reason: Any, *rest: Any) -> Any:
        """As in a stream, a call that a stop string cut off does not end with `tool_calls`."""
        result = super()._process_tool_calls(text, tools, dict(finish_reason), *rest)
        if any(_is_broken(call.function.arguments) for call in result.tool_calls or ()):
            return type(result)(result.tool_calls, result.remaining_text, finish_reason)
        return result


class NorthResponses(NorthChat):
    """Mixed into SGLang's handler of `/v1/responses`, which keeps JSON mode from the chat."""

    async def _make_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        request.stream = bool(request.stream)  # SGLang's router writes null, which SGLang refuses.
        if (wanted := request.text and request.text.format) is not None:
            _describe_json(request, wanted.type, wanted)
        return await super()._make_request(request, *args, **kwargs)


def _describe_json(request: Any, kind: str, holder: Any) -> None:
    """The template has an instruction for JSON mode, which SGLang never asks for."""
    if kind in ("json_object", "json_schema"):
        schema = getattr(holder, "schema_", None)
        text = schema and json.dumps(schema, ensure_ascii=False)
        _tell_template(request, response_format={"type": "json_object", "schema": text})


def _tell_template(request: Any, **values: Any) -> None:
    request.chat_template_kwargs = (request.chat_template_kwargs or {}) | values


def _is_broken(arguments: object) -> bool:
    try:
        if isinstance(arguments, str):
            parse_tool_call_arguments(arguments)
    except ValueError:
        return True
    return False
