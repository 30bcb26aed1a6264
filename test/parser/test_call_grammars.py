"""The grammars of forced and strict calls: what they allow, the parser must read."""

import dataclasses
import json

import pytest
import xgrammar
from xgrammar.testing import _is_grammar_accept_string as accepts

from mk_frontend.chat.parser import OutputFormat, Tools
from support import north_answers
from support.chat_families import FAMILIES
from support.parsing import parse

COMMAND = {"type": "object", "properties": {"cmd": {"type": "string"}}, "required": ["cmd"]}
STRICT = Tools({"run": COMMAND, "look": {}}, strict=["run"])
REQUIRED = Tools(STRICT.schemas, forced=["run", "look"])
ONE = dataclasses.replace(REQUIRED, parallel=False)
NAMED = Tools(STRICT.schemas, forced=["look"], parallel=False)
LS, LOOK = ("run", {"cmd": "ls"}), ("look", {"at": "home"})


FAMILY_OF = {
    "cohere_command4": "north",
    "qwen": "qwen3",
    "qwen3_coder": "qwen3-coder",
    "llama3": "llama-3.1",
}


def written(name, *calls):
    return FAMILIES[FAMILY_OF[name]].writes(None, calls=calls)


def allows(output_format, tools, output, prompt=""):
    grammar = xgrammar.Grammar.from_structural_tag(output_format.grammar(tools, prompt))
    return accepts(grammar, output)


@pytest.mark.parametrize("name", FAMILY_OF)
@pytest.mark.parametrize(
    ("tools", "calls", "allowed"),
    [
        (REQUIRED, [LS, LOOK], True),
        (REQUIRED, [("look", {})], True),
        (REQUIRED, [], False),
        (REQUIRED, [("run", {})], False),
        (REQUIRED, [("rnu", {})], False),
        (ONE, [LS], True),
        (ONE, [LS, LS], False),
        (NAMED, [LOOK], True),
        (NAMED, [LS], False),
        (STRICT, [], True),
        (STRICT, [LS, LOOK], True),
        (STRICT, [("run", {})], False),
        (dataclasses.replace(STRICT, parallel=False), [LS, LS], False),
    ],
)
def test_forced_and_strict_calls(name, tools, calls, allowed):
    output_format = OutputFormat(None, name, "")
    output = written(name, *calls) if calls else "No."
    assert allows(output_format, tools, output) == allowed
    if allowed:
        answer = parse(output_format.parser(tools, ""), [output])
        assert [(tool, json.loads(arguments)) for tool, arguments in answer.calls] == calls


def test_a_constrained_xml_value_ends_where_the_grammar_ends_it():
    output_format, output = (
        OutputFormat(None, "qwen3_coder", ""),
        written("qwen3_coder", LS).replace("ls\n", "ls"),
    )
    assert allows(output_format, ONE, output)
    assert parse(output_format.parser(ONE, ""), output).calls == (("run", '{"cmd": "ls"}'),)


def test_a_call_can_be_forced_without_a_parser():
    output_format = OutputFormat(None, None, "")
    assert allows(output_format, NAMED, written("llama3", LOOK))
    assert parse(output_format.parser(NAMED, ""), written("llama3", LOOK)).calls[0][0] == "look"
    assert output_format.grammar(STRICT, "") is None


def test_without_a_reasoning_parser_the_grammar_leaves_room_to_think():
    prompt, call = "<|START_THINKING|>", north_answers.action(LS)
    output = f"hm{north_answers.THOUGHT}{call}"
    assert allows(OutputFormat(None, "cohere_command4", prompt), ONE, output, prompt)
    assert allows(OutputFormat("cohere_command4", "cohere_command4", prompt), ONE, call, prompt)
