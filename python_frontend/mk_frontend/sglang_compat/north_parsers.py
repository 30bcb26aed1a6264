"""Replacements for SGLang's `cohere_command4` parsers.

SGLang runs the output through the reasoning parser, and what that leaves through the tool-call
parser. Each reads a whole answer as a stream of one piece, so the two ways cannot disagree.
"""

from itertools import groupby
from typing import Any

from sglang.srt.function_call import core_types as tool_types
from sglang.srt.function_call.base_format_detector import BaseFormatDetector
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.parser import reasoning_parser
from sglang.srt.parser.reasoning_parser import BaseReasoningFormatDetector, ReasoningParser

from mk_frontend.chat.north import PARSER_NAME
from mk_frontend.chat.north.actions import ActionReader, CallDelta
from mk_frontend.chat.north.grammar import action_grammar
from mk_frontend.chat.north.markers import Marker, Prose, Segment, Splitter, spelling

_ENDS_THINKING = (Marker.END_THINKING, Marker.START_TEXT, Marker.START_ACTION)


def install_parsers() -> None:
    ReasoningParser.DetectorMap[PARSER_NAME] = ThinkingDetector
    FunctionCallParser.ToolCallParserEnum[PARSER_NAME] = ActionDetector


class ThinkingDetector(BaseReasoningFormatDetector):
    """`force_reasoning` says whether the prompt ends inside a thinking block."""

    def __init__(
        self,
        stream_reasoning: bool = True,
        force_reasoning: bool = True,
        tool_call_parser_active: bool = False,
        **options: Any,
    ) -> None:
        start, end = Marker.START_THINKING.value, Marker.END_THINKING.value
        super().__init__(start, end, stream_reasoning=stream_reasoning, **options)
        self._thinking = force_reasoning
        self._leaves_actions = tool_call_parser_active
        self._passing_on = self._answered = False
        self._splitter, self._prose = Splitter(), Prose()
        self._thoughts: list[str] = []
        self._thoughts_sent = 0

    def detect_and_parse(self, text: str) -> Any:
        return self._maybe_apply_force_nonempty_content(self._parse(text, last=True))

    def parse_streaming_increment(self, new_text: str) -> Any:
        return self._parse(new_text, last=False)

    def finish(self) -> Any:
        result = self._parse("", last=True)
        if self._force_nonempty_content and not self._answered:
            result.normal_text = "".join(self._thoughts)
        return result

    def _parse(self, text: str, last: bool) -> Any:
        answer = "".join([self._read(segment) for segment in self._splitter.feed(text, last)])
        self._answered |= bool(answer)
        thought = ""
        if self.stream_reasoning or last or not self._thinking:
            thought = "".join(self._thoughts[self._thoughts_sent :])
            self._thoughts_sent = len(self._thoughts)
        return reasoning_parser.StreamingParseResult(normal_text=answer, reasoning_text=thought)

    def _read(self, segment: Segment) -> str:
        """Returns the piece's part of the answer."""
        # Only the tool-call parser can tell a marker from its spelling inside an argument.
        self._passing_on |= self._leaves_actions and segment is Marker.START_ACTION
        if self._passing_on:
            self._thinking = False
            return spelling(segment)
        if isinstance(segment, Marker):
            self._thinking |= segment is Marker.START_THINKING
            self._thinking &= segment not in _ENDS_THINKING
        elif self._thinking:
            self._thoughts.append(segment)
            return ""
        return self._prose.add(segment)


class ActionDetector(BaseFormatDetector):
    """Passes on calls to unknown tools too, so that the client can tell the model of its error."""

    def __init__(self) -> None:
        super().__init__()
        self.bot_token, self.eot_token = Marker.START_ACTION.value, Marker.END_ACTION.value
        self._splitter, self._prose, self._reader = Splitter(), Prose(), ActionReader()
        self._seen_action = self._in_action = False
        self._unread: list[str] = []
        """The open block, for as long as it has given no call."""
        self._calls_before = 0
        self._quoted_markers = ""
        """Markers that are part of a string if it goes on, but not if the output ends here."""
        self.incomplete_tool_call_indices = self._reader.unfinished

    def has_tool_call(self, text: str) -> bool:
        return self.bot_token in text

    def detect_and_parse(self, text: str, tools: Any) -> Any:
        result = self._parse(text, last=True)
        calls = []
        for _, group in groupby(result.calls, key=lambda delta: delta.tool_index):
            deltas = list(group)
            deltas[0].parameters = "".join(delta.parameters for delta in deltas)
            calls.append(deltas[0])
        result.calls = calls
        return result

    def parse_streaming_increment(self, new_text: str, tools: Any) -> Any:
        return self._parse(new_text, last=False)

    def finish(self, tools: Any) -> Any:
        return self._parse("", last=True)

    def get_structural_tag(
        self, tools: Any, tool_choice: Any, thinking_mode: bool, parallel_tool_calls: bool
    ) -> Any:
        return action_grammar(tools, tool_choice, thinking_mode, parallel_tool_calls)

    def structure_info(self) -> Any:
        raise NotImplementedError("SGLang asks for this only without get_structural_tag.")

    def _parse(self, text: str, last: bool) -> Any:
        prose, deltas = [], []
        for segment in self._splitter.feed(text, last):
            if not self._in_action:
                prose.append(self._read_prose(segment))
            elif isinstance(segment, str):
                deltas += self._read_json(segment)
            elif self._reader.in_string:
                self._quoted_markers += segment.value
            elif segment is Marker.END_ACTION:
                prose.append(self._end_block())
        calls = [
            tool_types.ToolCallItem(
                tool_index=each.index, name=each.name, parameters=each.arguments
            )
            for each in deltas
        ]
        return tool_types.StreamingParseResult(normal_text="".join(prose), calls=calls)

    def _read_prose(self, segment: Segment) -> str:
        if segment is Marker.START_ACTION:
            self._seen_action = self._in_action = True
            self._calls_before = self._reader.calls
        # Earlier text has been through the reasoning parser, unless the client wants it raw.
        return self._prose.add(segment) if self._seen_action else spelling(segment)

    def _read_json(self, text: str) -> list[CallDelta]:
        if self._reader.calls == self._calls_before:
            self._unread.append(text)
        text, self._quoted_markers = self._quoted_markers + text, ""
        return self._reader.feed(text)

    def _end_block(self) -> str:
        """A block without a call in it becomes text, so that it is not lost."""
        body = "".join(self._unread)
        self._unread.clear()
        self._in_action = False
        self._reader.end_block()
        return body if self._reader.calls == self._calls_before and body.strip("[] \n") else ""
