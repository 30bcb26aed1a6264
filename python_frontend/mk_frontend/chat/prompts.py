"""From a conversation to its prompt: escape, fit to the template, render and encode."""

import contextlib
import itertools
import json
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mk_frontend.chat.abilities import find_abilities
from mk_frontend.chat.conversation import Call, Conversation, Json, Message
from mk_frontend.chat.encoder import PromptEncoder
from mk_frontend.chat.escaping import BLANK, CUT, Escaper
from mk_frontend.chat.fitting import close_seams, fit
from mk_frontend.chat.jinja import Render
from mk_frontend.chat.toolbox import Toolbox
from mk_frontend.chat.written import Written, WrittenAnswers, WrittenArguments

# North's switch, Qwen's, and the one that clients use for other models. The first given decides.
THINKING_SWITCHES = ("reasoning", "enable_thinking", "thinking")
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt", "chat_template")
_ENDING_CHARACTERS = 100


class ChatIds(list[int]):
    system_tokens = 0
    """How many of them another conversation with this system prompt and these tools shares."""


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    ending: str
    """The last text before the answer, which tells the parser whether the model is thinking."""
    prefilled: bool = False
    """Whether the answer's text has begun."""


class PromptBuilder:
    def __init__(
        self, render: Render, tokenizer: Any, defaults: Mapping[str, Any], escapes: bool = True
    ) -> None:
        """`defaults` are variables of the template. Without `escapes`, clients can write tokens."""
        self.written = WrittenAnswers()
        self._render = render
        self._defaults = dict(defaults)
        self._can = find_abilities(render)
        self._encoder = PromptEncoder(tokenizer)
        added = tokenizer.added_tokens_decoder.values() if escapes else ()
        self._in_messages = Escaper(token.content for token in added if token.special)
        self._in_results = Escaper(token.content for token in added)

    def build(
        self, chat: Conversation, opens_answer: bool = True, add_special_tokens: bool = False
    ) -> Prompt:
        written = self.written.recall(chat.messages)
        messages = [
            self._message(each, written.get(n), chat.tools) for n, each in enumerate(chat.messages)
        ]
        functions = [self._in_messages.json(tool.function) for tool in chat.tools.listed]
        tools = [{"type": "function", "function": function} for function in functions]
        variables = self._variables(chat, messages) | {"tools": tools or None}

        def render(messages: list[Json], opens: bool) -> str:
            fitted = {"messages": fit(messages, tools, self._can), "add_generation_prompt": opens}
            return close_seams(self._render(variables | fitted))

        if chat.prefill and chat.messages[-1].role == "assistant" and not chat.messages[-1].calls:
            text, ending, prefilled = _prefilled(render, messages[:-1], messages[-1])
        else:
            text = ending = render(messages, opens_answer)
            prefilled = False
        ids = ChatIds(self._encoder.encode(text, add_special_tokens))

        # The shared beginning ends where this prompt differs from one with another question.
        system = itertools.takewhile(lambda message: message["role"] == "system", messages)
        with contextlib.suppress(ValueError):  # A template may refuse that made-up chat.
            other = render([*system, {"role": "user", "content": "?"}], True)
            same = map(operator.eq, ids, self._encoder.encode(other, add_special_tokens))
            ids.system_tokens = sum(itertools.takewhile(bool, same))
        return Prompt(ids, ending[-_ENDING_CHARACTERS:], prefilled)

    def _message(self, message: Message, written: Written | None, tools: Toolbox) -> Json:
        text = message.text
        if message.name and message.role in ("system", "user") and not self._can.names:
            text = f"{message.name}: {text}"
        is_result = message.role == "tool" or message.has_hosted_item
        escape = self._in_results if is_result else self._in_messages
        fields: Json = {"content": escape.text(text)}
        if message.role == "tool":
            fields["tool_call_id"] = escape.text(message.call_id or "")
        if message.role == "assistant" and _mentions_end_of_thinking(message):
            fields["content"] = fields["content"].replace("</think>", f"</{BLANK}think>")
        fields["role"] = message.role
        if message.name:
            fields["name"] = self._in_messages.text(message.name)
        if message.reasoning or (written and written.empty_thinking):
            fields["reasoning_content"] = self._in_messages.text(message.reasoning) or BLANK
        if message.calls:
            given = [call.arguments for call in message.calls]
            if written:
                pairs = zip(written.calls, message.calls, strict=True)
                given = [spelling.restore(call, tools) for spelling, call in pairs]
            fields["tool_calls"] = list(map(self._call, message.calls, given))
        return fields

    def _call(self, call: Call, given: Json) -> Json:
        escape = self._in_messages
        arguments = escape.json(given)
        if isinstance(given, WrittenArguments):
            arguments = WrittenArguments(arguments, escape.text(given.text))
        function = {"name": escape.name(call.name), "arguments": arguments}
        return {
            "id": self._in_results.text(call.id or ""),
            "type": "function",
            "function": function,
        }

    def _variables(self, chat: Conversation, messages: list[Json]) -> Json:
        for name in _OWN_VARIABLES:
            if name in chat.variables:
                raise ValueError(f"chat_template_kwargs may not set {name}.")
        variables = self._defaults | self._in_messages.json(chat.variables)
        if any("reasoning_content" in message for message in messages):
            variables.setdefault("preserve_thinking", True)  # Or Qwen3.6 rewrites earlier turns.
        if chat.json_schema is not None:  # North's template has an instruction for this.
            schema = json.dumps(chat.json_schema, ensure_ascii=False) if chat.json_schema else ""
            wanted = {"type": "json_object", "schema": self._in_messages.text(schema)}
            variables["response_format"] = wanted

        thinks = _first(_switch(chat.variables), chat.thinking, _switch(self._defaults))
        if thinks is not None:
            variables |= dict.fromkeys(THINKING_SWITCHES, thinks)
        default = variables.pop("reasoning_effort", None)
        effort = _first(chat.variables.get("reasoning_effort"), chat.effort, default)
        if effort is not None and (effort := self._can.nearest_effort(effort)) is not None:
            variables["reasoning_effort"] = self._in_messages.json(effort)
        return variables


def _mentions_end_of_thinking(answer: Message) -> bool:
    """Qwen3's template takes all text before a `</think>` for thinking, and may drop it. That is
    right only if the thinking came back within the text."""
    if "</think>" not in answer.text:
        return False
    holds_thinking = answer.text.lstrip().startswith("<think>") or "\n</think>\n\n" in answer.text
    return bool(answer.reasoning) or not holds_thinking


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def _switch(variables: Mapping[str, Any]) -> bool | None:
    if (switch := _first(*map(variables.get, THINKING_SWITCHES))) is not None:
        return bool(switch)
    return False if variables.get("reasoning_effort") == "none" else None


def _prefilled(
    render: Callable[[list[Json], bool], str], history: list[Json], last: Json
) -> tuple[str, str, bool]:
    """The prompt, its text before the answer, and whether the answer's text has begun."""
    text, thought = last["content"], last.get("reasoning_content", "")
    if text.startswith("<think>") and "</think>" not in text:
        return render(history, True).removesuffix("<think>\n") + text, "<think>", False
    if not text:
        shown = render([*history, last | {"reasoning_content": CUT}], False) if thought else ""
        before, cut, _ = shown.partition(CUT)
        if not cut:
            before, thought = render(history, True), ""
        return before + thought, before, False
    # With thinking that is empty, the template writes what it does when thinking is off.
    blank = {} if "</think>" in text else {"reasoning_content": BLANK}
    shown = render([*history, blank | last | {"content": text + CUT}], False)
    prompt, cut, _ = shown.partition(CUT)
    return prompt if cut else render(history, True) + text, "", True
