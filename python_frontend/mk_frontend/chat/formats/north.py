"""North's output, which is a row of blocks:

<|START_THINKING|>I should look.<|END_THINKING|><|START_TEXT|>Reading.<|END_TEXT|><|START_ACTION|>[
    {"tool_call_id": "0", "tool_name": "read", "parameters": {"path": "a.py"}}
]<|END_ACTION|>
"""

import re

from mk_frontend.chat.events import EventWriter
from mk_frontend.chat.formats import grammars
from mk_frontend.chat.formats.base import CallFormat, Grammar, ThinkingFormat, Tools
from mk_frontend.chat.formats.json_call import read_json_call
from mk_frontend.chat.formats.source import Reading, Source

START_THINKING, END_THINKING = "<|START_THINKING|>", "<|END_THINKING|>"
START_TEXT, END_TEXT = "<|START_TEXT|>", "<|END_TEXT|>"
START_ACTION, END_ACTION = "<|START_ACTION|>", "<|END_ACTION|>"
END_OF_TURN = "<|END_OF_TURN_TOKEN|>"

_AFTER_A_BLOCK = (START_THINKING, START_TEXT, START_ACTION, END_OF_TURN)
_MARKERS = (*_AFTER_A_BLOCK, END_THINKING, END_TEXT, END_ACTION)
_LIST_PUNCTUATION = re.compile(r"[\s,\[\]]*")
# Bounded, so that a model which is forced to call cannot write blank space for ever.
_SPACE = r"[ \n]{0,8}"


def _read_text(
    source: Source, out: EventWriter, openers: tuple[str, ...], prefilled: bool
) -> Reading[str]:
    """Leaves out the blocks' markers, and the blank space between blocks."""
    if prefilled:
        yield from _read_block(source, out, END_TEXT, openers)
    while (yield from source.peek()):
        marker = yield from source.accept_spaced(*_MARKERS)
        if marker in openers:
            source.position -= len(marker)
            return marker
        if marker == START_THINKING:
            yield from source.until((END_THINKING, START_TEXT, START_ACTION), out.reasoning)
        elif marker == START_ACTION:
            yield from _read_block(source, out, END_ACTION, openers)
        elif marker == START_TEXT or (not marker and (yield from source.looking_at("{"))):
            yield from _read_block(source, out, END_TEXT, openers)  # JSON mode has no markers.
        elif not marker and not (yield from source.accept_end()):
            yield from source.until(_MARKERS, out.text)
    return ""


def _read_block(
    source: Source, out: EventWriter, end: str, openers: tuple[str, ...]
) -> Reading[None]:
    """A marker within the block is text, unless what follows shows that it is meant."""
    while marker := (yield from source.until((end, *openers), out.text)):
        start = source.position
        source.position += len(marker)
        meant = yield from (_block_is_over if marker == end else _calls_begin)(source)
        source.position = start
        if meant:
            return
        out.text((yield from source.accept(marker)))


def _block_is_over(source: Source) -> Reading[bool]:
    following = yield from source.accept_spaced(*_AFTER_A_BLOCK)
    return bool(following) or (yield from source.accept_end())


def _calls_begin(source: Source) -> Reading[bool]:
    return bool((yield from source.accept_spaced("[")) and (yield from source.accept_spaced('{"')))


def _read_calls(source: Source, out: EventWriter, tools: Tools) -> Reading[bool]:
    """Reads a whole action block. What is no call in it becomes text, so that it is not lost."""
    if not (yield from source.accept_spaced(START_ACTION)):
        return False
    others, start = [], source.position
    yield from source.until(("{", END_ACTION))
    while (yield from source.looking_at("{")):
        before = source.position
        if (yield from read_json_call(source, out, tools, END_ACTION)):
            others.append(source.between(start, before))
            start = source.position
        yield from source.span(_LIST_PUNCTUATION)
    closed = yield from source.until((END_ACTION,))
    rest = source.since(start)
    source.position += len(closed)
    # The output may have stopped in a call's first fields, which would mean nothing as text.
    if closed or "}" in rest or "{" not in rest:
        others.append(rest)
    out.text("".join(other for other in others if not _LIST_PUNCTUATION.fullmatch(other)))
    return True


def _grammar(tools: Tools) -> Grammar:
    head = grammars.regex(_SPACE + r'\{"tool_call_id": "[0-9]{1,6}", "tool_name": ')
    call = grammars.sequence(head, grammars.any_json_tool(tools, "parameters"))
    calls = grammars.sequence("[", grammars.calls(tools, call, ","), grammars.regex(_SPACE + r"\]"))
    block = grammars.tag(START_ACTION, calls, END_ACTION)
    return block if tools.forced else grammars.text_with(block, repeats=False)


THINKING = ThinkingFormat(
    START_THINKING,
    END_THINKING,
    other_ends=(START_TEXT, START_ACTION),
    special_tokens=True,
    read_text=_read_text,
)
CALLS = CallFormat((START_ACTION,), _read_calls, _grammar)
