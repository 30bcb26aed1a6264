"""A chat in the one form that all three APIs are read into, before any template sees it."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from mk_frontend.chat.arguments import from_history
from mk_frontend.chat.toolbox import Toolbox
from mk_frontend.http.refusals import check_text_size
from mk_frontend.limits import MAX_JSON_VALUES

Json = dict[str, Any]
Role = Literal["system", "user", "assistant", "tool"]

# Claude Code changes this line in each request, so nothing after it would be cached.
# Only the fields go, since some proxies join the rest of the prompt to the same line.
BILLING_HEADER = re.compile(r"^x-anthropic-billing-header:(?: *[\w-]+=[^;\s]*;?)* *\r?\n?", re.M)
# How Claude Code and OpenCode begin a user's message that only adds to the tool results before it.
RESULT_ADDENDUM = re.compile(r"\s?(?:<system-reminder>|Attached \S{1,9} from tool result)")


@dataclass
class Call:
    id: str | None
    name: str
    sent: object
    """The arguments as they came: an object, or JSON in a string."""

    @functools.cached_property
    def arguments(self) -> Json:
        if isinstance(self.sent, str):
            return from_history(self.sent)
        return self.sent if isinstance(self.sent, dict) else {}


@dataclass(slots=True)
class Message:
    role: Role
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    call_id: str | None = None
    """Of the call that a tool's message answers."""
    name: str | None = None
    has_hosted_item: bool = False
    """Whether the text holds a call or result of a tool that another server ran."""


@dataclass
class Conversation:
    messages: list[Message]
    tools: Toolbox = field(default_factory=Toolbox)
    prefill: bool = False
    """Whether the model continues a last message of the assistant."""
    thinking: bool | None = None
    effort: str | float | None = None
    json_schema: Json | None = None
    """Of the answer. Empty for any JSON object."""
    variables: Json = field(default_factory=dict)
    """The client's `chat_template_kwargs`."""

    def __post_init__(self) -> None:
        if not self.messages:
            raise ValueError("Messages cannot be empty.")
        self._check_size()
        kept = list(_without_billing_header(self.messages)) or self.messages[:1]
        self.messages = _with_addenda_in_results(_as_turns(kept))

    def _check_size(self) -> None:
        """Runs first, since some later steps hold the GIL for a time that grows with the text."""
        calls = [call for message in self.messages for call in message.calls]
        others = [
            [(message.name, message.call_id) for message in self.messages],
            [(call.id, call.name, call.sent) for call in calls],
            [tool.function for tool in self.tools.listed],
            [self.json_schema, self.variables, self.effort],
        ]
        texts = [text for message in self.messages for text in (message.text, message.reasoning)]
        check_text_size(msgspec.json.encode(others).decode(), *texts)
        # The body's own limit does not look inside strings.
        packed = "".join([call.sent for call in calls if isinstance(call.sent, str)])
        if sum(map(packed.count, ",[{")) > MAX_JSON_VALUES:
            raise ValueError(
                f"The calls' arguments may hold at most {MAX_JSON_VALUES} JSON values."
            )


def join_parts(parts: Iterable[str]) -> str:
    """Adds a line break only between parts that would otherwise run into each other."""
    joined: list[str] = []
    for part in filter(None, parts):
        if joined and not (joined[-1][-1].isspace() or part[0].isspace()):
            joined.append("\n")
        joined.append(part)
    return "".join(joined)


def _without_billing_header(messages: list[Message]) -> Iterator[Message]:
    for message in messages:
        if message.role == "system" and "x-anthropic-billing-header" in message.text:
            message.text = BILLING_HEADER.sub("", message.text)
            if not message.text:
                continue
        yield message


def _as_turns(messages: list[Message]) -> Iterator[Message]:
    calls: list[Call] = []
    for role, group in itertools.groupby(messages, lambda message: message.role):
        run = list(group)
        if role == "assistant":
            run = _as_answers(run)
            calls = run[-1].calls
        elif role == "tool" and len(run) > 1:
            run = _in_order_of(calls, run)
        yield from run


def _with_addenda_in_results(turns: Iterable[Message]) -> list[Message]:
    """As a user's turn, an addendum would make Qwen3's template drop all earlier thinking."""
    kept: list[Message] = []
    addenda: dict[int, list[str]] = {}
    for turn in turns:
        follows_result = turn.role == "user" and kept and kept[-1].role == "tool"
        if follows_result and RESULT_ADDENDUM.match(turn.text):
            addenda.setdefault(len(kept) - 1, []).append(turn.text)
        else:
            kept.append(turn)
    for place, texts in addenda.items():
        kept[place].text = join_parts([kept[place].text, *texts])
    return kept


def _as_answers(run: list[Message]) -> list[Message]:
    """Joins the items of one answer. Messages that all hold text and no call stay apart."""
    if len(run) > 1 and any(item.calls or item.has_hosted_item or not item.text for item in run):
        text = join_parts(item.text for item in run)
        reasoning = join_parts(item.reasoning for item in run)
        calls = [call for item in run for call in item.calls]
        is_hosted = any(item.has_hosted_item for item in run)
        run = [Message("assistant", text, reasoning, calls, has_hosted_item=is_hosted)]
    if run[-1].calls and run[-1].text.isspace():
        run[-1].text = ""
    return run


def _in_order_of(calls: list[Call], results: list[Message]) -> list[Message]:
    """Most templates show no ids, so the model pairs results with calls by their order."""
    places = {call.id: place for place, call in enumerate(calls)}
    return sorted(results, key=lambda result: places.get(result.call_id, len(calls)))
