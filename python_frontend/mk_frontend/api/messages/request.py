"""Reads a request of `/v1/messages`."""

import uuid
from collections.abc import Iterator

from mk_frontend.api.content import is_hosted, part_text, text_of
from mk_frontend.api.fields import objects, optional, picked, required, string
from mk_frontend.api.options import ROUTING_FIELDS, Options, answer_schema, read_options
from mk_frontend.chat.conversation import (
    RESULT_ADDENDUM,
    Call,
    Conversation,
    Json,
    Message,
    Role,
    join_parts,
)
from mk_frontend.chat.toolbox import Tool, Toolbox

_ROLES: dict[str, Role] = {
    "user": "user",
    "assistant": "assistant",
    "system": "system",
    "developer": "system",
}
_MODES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}
_THINKING = {"enabled": True, "adaptive": True, "disabled": False}


def read_request(body: Json) -> tuple[Conversation, Options]:
    config = optional(body, "output_config", dict) or {}
    given = picked(body, "model", "max_tokens", "stream", "temperature", "top_k", "top_p")
    given |= picked(body, *ROUTING_FIELDS) | {"rid": f"msg_{uuid.uuid4().hex}"}
    given["stop"] = optional(body, "stop_sequences", list)
    if wanted := optional(config, "format", dict) or optional(body, "output_format", dict):
        schema = {"name": "response", "schema": required(wanted, "schema", dict)}
        given["response_format"] = {"type": "json_schema", "json_schema": schema}
    options = read_options(given)

    tools = Toolbox()
    for tool in objects(body, "tools"):
        _offer(tool, tools)
    for _ in objects(body, "mcp_servers"):
        tools.leave_out("mcp_servers")
    messages = [each for message in objects(body, "messages") for each in _messages(message, tools)]
    if messages and (system := text_of(body.get("system"), tools)).strip():
        messages.insert(0, Message("system", system))
    _choose(optional(body, "tool_choice", dict) or {}, tools)

    thinking = string(optional(body, "thinking", dict) or {}, "type")
    if thinking and thinking not in _THINKING:
        raise ValueError(f"thinking.type must be one of {', '.join(_THINKING)}.")
    return Conversation(
        messages,
        tools,
        prefill=True,
        thinking=_THINKING.get(thinking),
        effort=optional(config, "effort", str),
        json_schema=answer_schema(options),
        variables=optional(body, "chat_template_kwargs", dict) or {},
    ), options


def _offer(tool: Json, tools: Toolbox) -> None:
    kind = string(tool, "type") or "custom"
    if kind == "namespace":
        raise ValueError("tools of type namespace are supported only on /v1/responses.")
    if kind != "custom" and "input_schema" not in tool:
        tools.leave_out(f"{string(tool, 'name')} ({kind})".lstrip())
        return
    function = {
        "name": required(tool, "name", str),
        "description": optional(tool, "description", str),
        "parameters": optional(tool, "input_schema", dict),
        "input_examples": optional(tool, "input_examples", list),
    }
    strict, deferred = (bool(optional(tool, name, bool)) for name in ("strict", "defer_loading"))
    tools.offer(Tool(function, strict, deferred))


def _choose(choice: Json, tools: Toolbox) -> None:
    kind = string(choice, "type") or "auto"
    if kind not in _MODES:
        raise ValueError(f"tool_choice.type must be one of {', '.join(_MODES)}.")
    names = [required(choice, "name", str)] if kind == "tool" else None
    tools.choose(_MODES[kind], names, not (names or choice.get("disable_parallel_tool_use")))


def _messages(given: Json, tools: Toolbox) -> Iterator[Message]:
    if (role := _ROLES.get(string(given, "role"))) is None:
        raise ValueError(f"A message's role must be one of {', '.join(_ROLES)}.")
    if given.get("tool_calls"):
        raise ValueError("This route takes calls as tool_use blocks, not as tool_calls.")
    if not isinstance(given.get("content"), list):
        yield Message(role, text_of(given.get("content"), tools))
    elif role == "assistant":
        yield _answer(objects(given, "content"), tools)
    else:
        yield from _results_and_text(role, objects(given, "content"), tools)


def _answer(blocks: list[Json], tools: Toolbox) -> Message:
    texts, thoughts, calls, hosted = [], [], [], False
    for block in blocks:
        kind = block.get("type")
        if kind == "tool_use":
            arguments = block.get("input")
            calls.append(Call(optional(block, "id", str), string(block, "name"), arguments))
        elif kind in ("thinking", "redacted_thinking"):
            thoughts.append(string(block, "thinking"))
        else:
            texts.append(part_text(block, tools))
            hosted |= is_hosted(block)
    text, reasoning = join_parts(texts), join_parts(thoughts)
    return Message("assistant", text, reasoning, calls, has_hosted_item=hosted)


def _results_and_text(role: Role, blocks: list[Json], tools: Toolbox) -> Iterator[Message]:
    results, addenda, texts = [], [], []
    for block in blocks:
        if block.get("type") == "tool_result":
            results.append(_result(block, tools))
        elif RESULT_ADDENDUM.match(text := part_text(block, tools)) and results:
            addenda.append(Message(role, text))
        else:
            texts.append(text)
    yield from results + addenda
    if any(texts) or not results:
        yield Message(role, join_parts(texts))


def _result(block: Json, tools: Toolbox) -> Message:
    text = text_of(block.get("content"), tools)
    if block.get("is_error") and "error" not in text[:40].lower():
        text = f"Error: {text}"
    return Message("tool", text, call_id=string(block, "tool_use_id") or string(block, "id"))
