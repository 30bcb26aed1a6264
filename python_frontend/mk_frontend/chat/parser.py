"""Splits a model's output into reasoning, text and tool calls, as it streams.

Only a format's markers are taken out, with the blank space that its template writes around them.
So the answer, when a client sends it back, renders to the tokens that the model wrote.
"""

import json
from typing import Protocol

from mk_frontend.chat.events import Event, EventWriter
from mk_frontend.chat.formats import CALL_FORMATS, THINKING_FORMATS, grammars, llama
from mk_frontend.chat.formats.base import CallFormat, ThinkingFormat, Tools, read_plain_text
from mk_frontend.chat.formats.source import Reading, Source
from mk_frontend.chat.parser_choice import parsers_for

__all__ = ["OutputFormat", "OutputParser", "Parser", "Tools"]

# An answer hardly ever begins with one of these, but a sentence about a marker goes on with one.
_AFTER_A_MENTION = " `'\".,:;)"


class Parser(Protocol):
    def feed(self, text: str) -> list[Event]: ...

    def finish(self, cut_off: bool = False) -> list[Event]: ...


class OutputFormat:
    """A server's two parsers. `prompt` is the end of the generation prompt, without any prefill."""

    def __init__(
        self, reasoning_parser: str | None, tool_call_parser: str | None, template: str
    ) -> None:
        self._thinking = THINKING_FORMATS[reasoning_parser] if reasoning_parser else None
        self._calls = CALL_FORMATS[tool_call_parser] if tool_call_parser else None
        self._thinks_unasked = "enable_thinking" in template
        # How the model thinks, even if the server runs without a reasoning parser.
        native = parsers_for(template)["reasoning_parser"]
        self._native_thinking = THINKING_FORMATS[native] if native else None

    def thinks(self, prompt: str) -> bool:
        """Whether the scheduler should wait for the end of thinking before it applies a grammar."""
        return self._thinking is not None and self._begins_with(self._thinking, prompt)

    def keeps_special_tokens(self, tools: Tools) -> bool:
        """Whether the detokenizer must leave them in the text, since some are markers."""
        for_thinking = self._thinking is not None and self._thinking.special_tokens
        return for_thinking or self._call_format(tools) is not None

    def grammar(self, tools: Tools, prompt: str) -> str | None:
        """The structural tag that enforces `tool_choice` and strict schemas, if one is needed."""
        calls = self._call_format(tools)
        if not (calls and calls.grammar and tools.need_grammar):
            return None
        answer = calls.grammar(tools)
        # Without a reasoning parser, the scheduler applies the grammar from the first token.
        thinking = None if self._thinking else self._native_thinking
        if thinking and self._begins_with(thinking, prompt):
            answer = grammars.sequence(grammars.tag("", grammars.ANY_TEXT, thinking.end), answer)
        return json.dumps({"type": "structural_tag", "format": answer})

    def parser(
        self, tools: Tools, prompt: str, prefilled: bool = False, separate_reasoning: bool = True
    ) -> Parser:
        thinking = self._thinking if separate_reasoning else None
        return OutputParser(thinking, self._call_format(tools), tools, prompt, prefilled)

    def _call_format(self, tools: Tools) -> CallFormat | None:
        if not tools.schemas:
            return None
        return self._calls or (llama.CALLS if tools.forced else None)

    def _begins_with(self, thinking: ThinkingFormat, prompt: str) -> bool:
        unasked = self._thinks_unasked and not thinking.is_closed_by(prompt)
        return unasked or thinking.is_open_after(prompt)


class OutputParser:
    """Reads one output, in time that is linear in its length."""

    def __init__(
        self,
        thinking: ThinkingFormat | None,
        calls: CallFormat | None,
        tools: Tools,
        prompt: str,
        prefilled: bool,
    ) -> None:
        self._source, self._out = Source(), EventWriter()
        self._calls, self._tools = calls, tools
        self._openers = calls.openers if calls else ()
        self._cut_off = False
        self._reader = self._read(thinking, prompt, prefilled)

    def feed(self, text: str) -> list[Event]:
        self._source.append(text)
        next(self._reader, None)
        return self._out.take()

    def finish(self, cut_off: bool = False) -> list[Event]:
        """`cut_off` says that the model did not end the output itself."""
        self._source.ended, self._cut_off = True, cut_off
        return self.feed("")

    def _read(self, thinking: ThinkingFormat | None, prompt: str, prefilled: bool) -> Reading[None]:
        source, out = self._source, self._out
        if thinking and not prefilled:
            if (yield from source.accept_spaced(thinking.start)):
                yield from source.accept(thinking.padding)
                yield from self._read_thinking(thinking)
            elif thinking.is_open_after(prompt):
                yield from self._read_thinking(thinking)
        if self._calls and self._calls.bare and not prefilled:
            yield from self._read_calls(self._calls)
        read_text = thinking.read_text if thinking else read_plain_text
        while (yield from read_text(source, out, self._openers, prefilled)):
            prefilled = False
            if not (self._calls and (yield from self._read_calls(self._calls))):
                out.text((yield from source.take()))

    def _read_thinking(self, thinking: ThinkingFormat) -> Reading[None]:
        source, out = self._source, self._out
        ends = (thinking.padding + thinking.end, thinking.end)
        yield from source.until((*ends, *thinking.other_ends, *self._openers), out.reasoning)
        # A call from here on is a draft if the thinking is closed later, and real if the model
        # stops without closing it. The same goes for an end marker that the model seems only to
        # mention. The rest is held back until that is known.
        held, mentions = source.position, []
        while (end := (yield from source.until(ends))) == thinking.end:
            if not (yield from source.looking_at(*(end + each for each in _AFTER_A_MENTION))):
                break
            mentions.append(source.position)
            source.position += len(end)
        if not (end or self._cut_off):
            if not mentions:
                source.position = held
                return
            source.position, end = mentions[0], thinking.end
        out.reasoning(source.since(held))
        source.position += len(end)
        yield from source.accept(thinking.padding * 2, thinking.padding)

    def _read_calls(self, calls: CallFormat) -> Reading[bool]:
        """Reads calls for as long as they follow each other. Stays put if there is none."""
        source = self._source
        first = after_calls = source.position
        while (yield from calls.read(source, self._out, self._tools)):
            after_calls = source.position
        source.position = after_calls
        if after_calls > first:
            yield from source.accept_end()
        return after_calls > first
