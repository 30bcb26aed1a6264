"""Reads a request of `/v1/responses`."""

import base64
import contextlib
import itertools
import uuid
import zlib
from collections.abc import Mapping
from typing import Any

from sglang.srt.entrypoints.openai.responses_adapters import CUSTOM_TOOL_INPUT_KEY

from mk_frontend.api import fields
from mk_frontend.api.chat_completions.request import SYSTEM_ROLES, role_of
from mk_frontend.api.content import hosted_item, text_of
from mk_frontend.api.fields import objects, optional, picked, string
from mk_frontend.api.options import ROUTING_FIELDS, Options, answer_schema, read_options
from mk_frontend.api.responses.tools import ResponseTools
from mk_frontend.api.tool_choice import choose, qualified
from mk_frontend.chat.conversation import Call, Conversation, Json, Message, join_parts

DEFAULT_TEMPERATURE = 0.7  # SGLang's, on this route alone
MAX_COMPRESSION_RATIO = 64
_OPTIONS = (
    *ROUTING_FIELDS, "cache_salt", "chat_template_kwargs", "extra_key", "frequency_penalty",
    "min_p", "model", "parallel_tool_calls", "presence_penalty", "repetition_penalty",
    "session_id", "stop", "stream", "temperature", "top_k", "top_logprobs", "top_p",
)  # fmt: skip


def input_items(body: Json) -> list[Json]:
    if isinstance(body.get("input"), str):
        return [{"role": "user", "content": body["input"]}]
    return objects(body, "input")


def includes(body: Json, name: str) -> bool:
    return name in (optional(body, "include", list) or ())


def read_request(
    body: Json, items: list[Json], defaults: Mapping[str, Any]
) -> tuple[Conversation, Options, ResponseTools]:
    """`items` are the earlier responses' and the request's own."""
    fields.refuse(body, "conversation", "prompt")
    options = _options(body, defaults)
    tools = ResponseTools()
    for tool in objects(body, "tools"):
        tools.add(tool)
    messages = [Message("system", system)] if (system := string(body, "instructions")) else []
    opening = len(list(itertools.takewhile(lambda item: item.get("role") in SYSTEM_ROLES, items)))
    for place, item in enumerate(items):
        if place < opening and item.get("type") == "additional_tools":
            for tool in objects(item, "tools"):  # Codex gives some models all their tools this way.
                tools.add(tool)
        else:
            messages.append(_message(item, tools))
    choose(body, tools, options.parallel_tool_calls)
    chat = Conversation(
        messages,
        tools,
        effort=options.reasoning_effort,
        json_schema=answer_schema(options),
        variables=options.chat_template_kwargs or {},
    )
    return chat, options, tools


def _options(body: Json, defaults: Mapping[str, Any]) -> Options:
    limit = optional(body, "max_output_tokens", int)
    if limit is not None and limit < 1:
        raise ValueError(f"max_output_tokens must be at least 1, not {limit}.")
    wanted = optional(optional(body, "text", dict) or {}, "format", dict)
    if wanted and wanted.get("type") == "json_schema":
        wanted = {
            "type": "json_schema",
            "json_schema": {"name": "response"} | picked(wanted, "schema"),
        }
    given = picked(body, *_OPTIONS) | {
        "max_tokens": limit,
        "response_format": wanted or None,
        "reasoning_effort": (optional(body, "reasoning", dict) or {}).get("effort"),
        "logprobs": includes(body, "message.output_text.logprobs"),
        "rid": string(body, "request_id") or f"resp_{uuid.uuid4().hex}",
    }
    if "temperature" not in defaults:
        given.setdefault("temperature", DEFAULT_TEMPERATURE)
    return read_options(given)


def _message(item: Json, tools: ResponseTools) -> Message:
    kind, call_id = string(item, "type"), optional(item, "call_id", str)
    if kind in ("", "message"):
        if item.get("tool_calls"):
            raise ValueError("This route takes calls as function_call items, not as tool_calls.")
        return Message(role_of(item), text_of(item.get("content"), tools))
    if kind == "agent_message":  # From one of Codex's sub-agents.
        text = text_of(item.get("content"), tools)
        return Message("user", join_parts([string(item, "author"), text]))
    if kind == "reasoning":
        texts = (text_of(item.get(name), tools) for name in ("content", "summary"))
        reasoning = next(filter(None, texts), "") or _unpacked(string(item, "encrypted_content"))
        return Message("assistant", reasoning=reasoning)
    if kind in ("function_call", "custom_tool_call"):
        name = qualified(string(item, "namespace"), string(item, "name"))
        if kind == "function_call":
            arguments = item.get("arguments")
        else:
            arguments = {CUSTOM_TOOL_INPUT_KEY: string(item, "input")}
        return Message("assistant", calls=[Call(call_id, name, arguments)])
    if kind in ("function_call_output", "custom_tool_call_output"):
        return Message("tool", text_of(item.get("output"), tools), call_id=call_id)
    if kind == "tool_search_call":
        search = Call(call_id, "tool_search", item.get("arguments"))
        return Message("assistant", calls=[search])
    if kind in ("tool_search_output", "additional_tools"):
        names = [name for tool in objects(item, "tools") for name in tools.add(tool, deferred=True)]
        found = join_parts(map(tools.load, names)) or "No tools were found."
        return Message("system" if kind == "additional_tools" else "tool", found, call_id=call_id)
    if kind.endswith(("_call_output", "_approval_response", "_update")) or "compaction" in kind:
        return Message("user", hosted_item(item), has_hosted_item=True)
    if kind.endswith("_call") or kind.startswith("mcp_"):
        return Message("assistant", hosted_item(item), has_hosted_item=True)
    raise ValueError(f"This server does not support input items of type {kind!r}.")


def _unpacked(state: str) -> str:
    """Reads what `encode_reasoning_state` wrote. SGLang's reader would inflate it without bound."""
    with contextlib.suppress(ValueError, zlib.error):
        packed = base64.urlsafe_b64decode(state.partition(".")[2])
        text = zlib.decompressobj().decompress(packed, MAX_COMPRESSION_RATIO * len(state))
        return text.decode(errors="ignore")
    return ""
