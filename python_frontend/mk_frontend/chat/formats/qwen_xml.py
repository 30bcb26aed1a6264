"""The calls of Qwen3-Coder, Qwen3.6 and Qwen3.8, in which nothing is escaped:

<tool_call>
<function=read>
<parameter=path>
a.py
</parameter>
</function>
</tool_call>
"""

import json
import re

from mk_frontend.chat.events import EventWriter
from mk_frontend.chat.formats import grammars
from mk_frontend.chat.formats.base import CallFormat, Grammar, Tools
from mk_frontend.chat.formats.qwen_json import AFTER_THINKING, END, START
from mk_frontend.chat.formats.source import Emit, Reading, Source
from mk_frontend.chat.formats.xml_values import ValueWriter, parameter_types

FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"
_NAME = re.compile(r"[^<>\n]*")
_SPACES = re.compile(r"[ \t\r]*")


def _read(source: Source, out: EventWriter, tools: Tools) -> Reading[bool]:
    opened = yield from source.accept_spaced(START)
    name = yield from _read_tag(source, FUNCTION)
    # Qwen3-Coder sometimes leaves out `<tool_call>`. A call within a line is then only an example.
    is_bare_call = name in tools.schemas and (yield from _ends_the_line(source))
    if not (name and (opened or is_bare_call)):
        return False
    following = yield from _read_next_tag(source)
    if not following:
        return False

    out.start_call(name)
    out.arguments("{")
    separator = ""
    while following and following != END_FUNCTION:
        out.arguments(f"{separator}{json.dumps(following, ensure_ascii=False)}: ")
        separator = ", "
        value = ValueWriter(parameter_types(tools.schemas.get(name), following), out.arguments)
        following = yield from _read_value(source, value.add, tools.constrains(name))
        value.close(whole=bool(following))
    if following:
        out.arguments("}")
        out.end_call()
        yield from source.accept_spaced(END)
    return True


def _read_tag(source: Source, opening: str) -> Reading[str]:
    """The name in a tag such as `<function=name>`, or ""."""
    if not (yield from source.accept_spaced(opening)):
        return ""
    start = source.position
    yield from source.span(_NAME)
    name = source.since(start)
    return name if (yield from source.accept(">")) else ""


def _read_next_tag(source: Source) -> Reading[str]:
    """The next parameter's name, `END_FUNCTION`, or "" for anything else."""
    end = yield from source.accept_spaced(END_FUNCTION)
    return end or (yield from _read_tag(source, PARAMETER))


def _read_value(source: Source, emit: Emit, constrained: bool) -> Reading[str]:
    """Also reads and returns the tag that follows, without which the value goes on."""
    on_own_lines = bool((yield from source.accept("\n")))
    # The closing tag must have a line of its own, unless the value began on its opening tag's line,
    # or a grammar applies, which takes the tag for the end wherever it stands.
    needs_line = on_own_lines and not constrained
    closers = (f"\n{END_PARAMETER}",) if needs_line else (f"\n{END_PARAMETER}", END_PARAMETER)
    closer = yield from source.looking_at(END_PARAMETER)  # An empty value may have no line.
    while closer := closer or (yield from source.until(closers, emit)):
        source.position = after = source.position + len(closer)
        may_end = not needs_line or (yield from _ends_the_line(source))
        if may_end and (following := (yield from _read_next_tag(source))):
            return following
        source.position = after
        emit(closer)
        closer = ""
    return ""


def _ends_the_line(source: Source) -> Reading[bool]:
    yield from source.span(_SPACES)
    return (yield from source.peek()) == "\n"


def _grammar(tools: Tools) -> Grammar:
    body = grammars.any_tool(tools, lambda name: f"{name}>", style="qwen_xml", max_whitespace_cnt=1)
    function = grammars.tag(FUNCTION, body, f"{END_FUNCTION}\n{END}")
    if not tools.forced:
        return grammars.text_with(function, repeats=tools.parallel)
    call = grammars.sequence(f"{START}\n", function)
    return grammars.sequence(AFTER_THINKING, grammars.calls(tools, call, "\n"))


_OPENERS = tuple(blank + tag for blank in ("\n\n", "\n", "") for tag in (START, FUNCTION))
CALLS = CallFormat(_OPENERS, _read, _grammar)
