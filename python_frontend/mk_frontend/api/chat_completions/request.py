"""Reads a request of `/v1/chat/completions`."""

from mk_frontend.api import fields
from mk_frontend.api.content import left_out, text_of
from mk_frontend.api.fields import objects, optional, required, string
from mk_frontend.api.options import Options, answer_schema, read_options
from mk_frontend.api.tool_choice import choose
from mk_frontend.chat.conversation import Call, Conversation, Json, Message, Role, join_parts
from mk_frontend.chat.toolbox import Tool, Toolbox

SYSTEM_ROLES = ("system", "developer", "root", "latest_reminder")
ROLES: dict[str, Role] = {
    **dict.fromkeys(SYSTEM_ROLES, "system"),
    "user": "user",
    "assistant": "assistant",
    **dict.fromkeys(["tool", "function"], "tool"),
}
_UNSTREAMED_ONLY = ("return_prompt_token_ids", "return_token_ids", "return_meta_info")


def read_request(body: Json) -> tuple[Conversation, Options]:
    fields.refuse(body, "functions", "audio")
    options = read_options(body)
    for name in _UNSTREAMED_ONLY if options.stream else ():
        if getattr(options, name):
            raise ValueError(f"{name} is not supported with streaming.")

    tools = Toolbox()
    for tool in objects(body, "tools"):
        _offer(tool, tools)
    if body.get("web_search_options") is not None:
        tools.leave_out("web_search_options")
    messages = [_message(each, tools) for each in objects(body, "messages")]
    choose(body, tools, options.parallel_tool_calls)

    switch = options.thinking.get("type") if isinstance(options.thinking, dict) else None
    variables = options.chat_template_kwargs or {}
    if switch == "disabled":  # SGLang has turned these on if the request also gives an effort.
        variables |= {"thinking": False, "enable_thinking": False}
    return Conversation(
        messages,
        tools,
        prefill=options.continue_final_message,
        thinking=None if switch is None else switch != "disabled",
        effort=options.reasoning_effort,
        json_schema=answer_schema(options),
        variables=variables,
    ), options


def role_of(message: Json) -> Role:
    if (role := ROLES.get(string(message, "role").lower())) is None:
        raise ValueError(f"A message's role must be one of {', '.join(ROLES)}.")
    return role


def _offer(tool: Json, tools: Toolbox, deferred: bool = False) -> str:
    """Returns the tool's name."""
    kind = string(tool, "type") or "function"
    if kind in ("custom", "namespace"):
        raise ValueError(f"tools of type {kind} are supported only on /v1/responses.")
    if kind != "function" and "function" not in tool:
        tools.leave_out(kind)
        return kind
    function = dict(required(tool, "function", dict))
    name = required(function, "name", str)
    function["parameters"] = optional(function, "parameters", dict)
    deferred |= bool(function.pop("defer_loading", None) or tool.get("defer_loading"))
    tools.offer(Tool(function, bool(optional(function, "strict", bool)), deferred))
    return name


def _message(given: Json, tools: Toolbox) -> Message:
    role, content = role_of(given), given.get("content")
    if role == "assistant":
        return _answer(given, tools)
    text = text_of(content, tools)
    if "tools" in given:  # SGLang lets a message bring tools along.
        loaded = [
            tools.load(_offer(each, tools, deferred=True)) for each in objects(given, "tools")
        ]
        text = join_parts([text, *loaded])
    call_id = optional(given, "tool_call_id", str)
    return Message(role, text, call_id=call_id, name=optional(given, "name", str))


def _answer(given: Json, tools: Toolbox) -> Message:
    content, reasoning = given.get("content"), string(given, "reasoning_content")
    if not reasoning and isinstance(given.get("reasoning"), str):
        reasoning = given["reasoning"]
    # LiteLLM and OpenRouter hand the thinking back in lists of their own.
    thoughts = objects(given, "thinking_blocks") or objects(given, "reasoning_details")
    if isinstance(content, list):
        thoughts = [*filter(_is_thought, content)] or thoughts
        content = [part for part in content if not _is_thought(part)]
    texts = [string(t, "thinking") or string(t, "text") or string(t, "summary") for t in thoughts]
    reasoning = reasoning or join_parts(texts)
    calls = [_call(each) for each in objects(given, "tool_calls")]
    if legacy := optional(given, "function_call", dict):
        calls.append(_call({"function": legacy}))
    audio = left_out("Audio") if given.get("audio") else ""
    text = join_parts([text_of(content, tools), string(given, "refusal"), audio])
    return Message("assistant", text, reasoning, calls, name=optional(given, "name", str))


def _is_thought(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in ("thinking", "reasoning")


def _call(given: Json) -> Call:
    function = required(given, "function", dict)
    arguments = function.get("arguments")
    return Call(optional(given, "id", str), string(function, "name"), arguments)
