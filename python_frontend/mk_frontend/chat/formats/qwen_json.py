"""The calls of Qwen2.5, Qwen3 and Hermes:

<tool_call>
{"name": "read", "arguments": {"path": "a.py"}}
</tool_call>
"""

from mk_frontend.chat.events import EventWriter
from mk_frontend.chat.formats import grammars
from mk_frontend.chat.formats.base import CallFormat, Grammar, Tools
from mk_frontend.chat.formats.json_call import read_json_call
from mk_frontend.chat.formats.source import Reading, Source

START, END = "<tool_call>", "</tool_call>"
# The grammar begins right after `</think>`, which the model follows with an empty line.
AFTER_THINKING = grammars.regex(r"\n{0,2}")


def _read(source: Source, out: EventWriter, tools: Tools) -> Reading[bool]:
    if not (yield from source.accept_spaced(START)):
        return False
    if not (yield from read_json_call(source, out, tools, END)):
        return False
    yield from source.accept_spaced(END)
    return True


def _grammar(tools: Tools) -> Grammar:
    body = grammars.sequence('\n{"name": ', grammars.any_json_tool(tools, "arguments"))
    call = grammars.tag(START, body, f"\n{END}")
    if not tools.forced:
        return grammars.text_with(call, repeats=tools.parallel)
    return grammars.sequence(AFTER_THINKING, grammars.calls(tools, call, "\n"))


CALLS = CallFormat((f"\n{START}", START), _read, _grammar)
