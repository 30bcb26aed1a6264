"""Llama 3's calls, which begin the answer or follow `<|python_tag|>`:

{"name": "read", "parameters": {"path": "a.py"}}

A model without a format of its own is made to write this one when a call is forced.
"""

from mk_frontend.chat.events import EventWriter
from mk_frontend.chat.formats import grammars
from mk_frontend.chat.formats.base import CallFormat, Grammar, Tools
from mk_frontend.chat.formats.json_call import read_json_call
from mk_frontend.chat.formats.source import Reading, Source

PYTHON_TAG = "<|python_tag|>"


def _read(source: Source, out: EventWriter, tools: Tools) -> Reading[bool]:
    if out.calls:
        yield from source.accept_spaced(";", ",")
    yield from source.accept_spaced(PYTHON_TAG)
    return (yield from read_json_call(source, out, tools, closer=None))


def _grammar(tools: Tools) -> Grammar:
    call = grammars.sequence('{"name": ', grammars.any_json_tool(tools, "parameters"))
    calls = grammars.calls(tools, call, "; ")
    if tools.forced:
        return calls
    unlike_a_call = grammars.regex(r"[^{< \t\r\n]|<[^|]")
    text = grammars.sequence(unlike_a_call, {"type": "any_text", "excludes": [PYTHON_TAG]})
    return grammars.either(calls, text)


CALLS = CallFormat((PYTHON_TAG,), _read, _grammar, bare=True)
