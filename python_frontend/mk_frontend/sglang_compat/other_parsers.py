"""SGLang's parsers for the formats that we have none for, behind our parser's interface."""

import dataclasses
import functools
import json
from typing import Any

from sglang.srt.entrypoints.openai.protocol import Tool, ToolChoice
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.parser.reasoning_parser import ReasoningParser

from mk_frontend.chat.events import Event, EventWriter, Reasoning
from mk_frontend.chat.formats import CALL_FORMATS, THINKING_FORMATS
from mk_frontend.chat.formats.base import CallFormat, ThinkingFormat
from mk_frontend.chat.formats.source import Reading, Source
from mk_frontend.chat.parser import OutputFormat, Parser, Tools


def output_format(
    reasoning_parser: str | None, tool_call_parser: str | None, template: str, tokenizer: Any
) -> OutputFormat:
    """For any names that SGLang knows."""
    return _AnyFormat(reasoning_parser, tool_call_parser, template, tokenizer)


class _AnyFormat(OutputFormat):
    def __init__(
        self, reasoning: str | None, calls: str | None, template: str, tokenizer: Any
    ) -> None:
        self._other_reasoning = None if reasoning in THINKING_FORMATS else reasoning
        self._other_calls = None if calls in CALL_FORMATS else calls
        self._tokenizer = tokenizer
        super().__init__(
            None if self._other_reasoning else reasoning,
            None if self._other_calls else calls,
            template,
        )
        if self._other_reasoning:
            detector = ReasoningParser(reasoning, tokenizer=tokenizer).detector
            start, end = detector.think_start_token, detector.think_end_token
            self._thinking = ThinkingFormat(
                start, end, always=detector.force_reasoning, special_tokens=True
            )

    def grammar(self, tools: Tools, prompt: str) -> str | None:
        return self._sglangs_grammar(tools) or super().grammar(tools, prompt)

    def parser(
        self, tools: Tools, prompt: str, prefilled: bool = False, separate_reasoning: bool = True
    ) -> Parser:
        if not (self._other_reasoning and self._thinking and separate_reasoning) or prefilled:
            return super().parser(tools, prompt, prefilled, separate_reasoning)
        first = ReasoningParser(
            self._other_reasoning,
            force_reasoning=self._thinking.is_open_after(prompt),
            tokenizer=self._tokenizer,
            tool_call_parser_active=bool(tools.schemas),
        )
        return _AfterReasoning(first, super().parser(tools, prompt, separate_reasoning=False))

    def _call_format(self, tools: Tools) -> CallFormat | None:
        if not (self._other_calls and tools.schemas) or (
            tools.forced and not self._sglangs_grammar(tools)
        ):
            return super()._call_format(tools)
        parser = self._call_parser(tools)
        # Some formats have several openers, which begin alike.
        opener = (parser.detector.bot_token or "")[:2]
        read = functools.partial(_read_to_the_end, parser)
        return CallFormat((opener,) if opener else (), read, grammar=None, bare=not opener)

    def _call_parser(self, tools: Tools) -> FunctionCallParser:
        offered = [
            Tool(function={"name": name, "parameters": schema, "strict": tools.constrains(name)})
            for name, schema in tools.schemas.items()
        ]
        return FunctionCallParser(offered, self._other_calls, self._tokenizer)

    def _sglangs_grammar(self, tools: Tools) -> str | None:
        if not (self._other_calls and tools.need_grammar):
            return None
        choice = "required" if tools.forced else "auto"
        if len(tools.forced) == 1 and not tools.parallel:
            choice = ToolChoice(function={"name": next(iter(tools.forced))})
        constraint = self._call_parser(tools).get_structure_constraint(choice, tools.parallel)
        if constraint and constraint[0] == "structural_tag":
            return json.dumps(constraint[1].model_dump(by_alias=True))
        return None


def _read_to_the_end(
    parser: FunctionCallParser, source: Source, out: EventWriter, tools: Tools
) -> Reading[bool]:
    """SGLang's parsers lose calls when a chunk has several tokens, so they get the whole rest."""
    start = source.position
    yield from source.until(())
    rest = source.since(start)
    text, calls = parser.parse_non_stream(rest)
    out.text(text if calls else rest)
    for call in calls:
        out.start_call(call.name)
        out.arguments(call.parameters or "{}")
        out.end_call()
    return bool(rest)


@dataclasses.dataclass
class _AfterReasoning:
    reasoning: ReasoningParser
    answer: Parser

    def feed(self, text: str) -> list[Event]:
        return self._pass_on(*self.reasoning.parse_stream_chunk(text))

    def finish(self, cut_off: bool = False) -> list[Event]:
        return self._pass_on(*self.reasoning.parse_stream_end()) + self.answer.finish(cut_off)

    def _pass_on(self, thought: str | None, text: str | None) -> list[Event]:
        return [*([Reasoning(thought)] if thought else []), *self.answer.feed(text or "")]
