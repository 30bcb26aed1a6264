"""SGLang's names for parsers, of our formats and of others."""

import json

import xgrammar
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.parser.reasoning_parser import ReasoningParser
from xgrammar.testing import _is_grammar_accept_string as accepts

from mk_frontend.chat.formats import CALL_FORMATS, THINKING_FORMATS
from mk_frontend.chat.parser import Tools
from mk_frontend.sglang_compat.other_parsers import output_format
from support.parsing import Answer, gather, parse

SCHEMAS = {"run": {"type": "object", "properties": {"cmd": {"type": "string"}}}}
FORCED = Tools(SCHEMAS, forced=["run"], parallel=False)
LS = ("run", '{"cmd": "ls"}')


def test_the_scheduler_and_the_parser_end_thinking_at_the_same_marker():
    assert CALL_FORMATS.keys() <= FunctionCallParser.ToolCallParserEnum.keys()
    for name, thinking in THINKING_FORMATS.items():
        assert ReasoningParser(name).detector.think_end_token == thinking.end


def test_other_formats_give_the_same_events():
    mistral = output_format("mistral", "mistral", "", None)
    chunks = ["[THINK]", "Hm.", "[/THINK]", "Now."]
    chunks.append('[TOOL_CALLS] [{"name": "run", "arguments": {"cmd": "ls"}}]')
    for split in (chunks, ["".join(chunks)]):
        assert parse(mistral.parser(Tools(SCHEMAS), ""), split) == Answer("Hm.", "Now.", (LS,))
    assert gather(mistral.parser(Tools(SCHEMAS), "").feed("So far")).text == "So far"
    assert parse(mistral.parser(Tools(SCHEMAS), ""), ["See [Two]."]) == Answer(text="See [Two].")


def test_our_thinking_goes_with_a_format_of_sglangs():
    mixed = output_format("qwen3", "pythonic", "", None)
    output = '<think>\nHm.\n</think>\n\n[run(cmd="ls")]'
    assert parse(mixed.parser(Tools(SCHEMAS), ""), output) == Answer("Hm.", "", (LS,))


def test_a_forced_call_is_read_in_the_format_of_its_grammar():
    mistral = output_format(None, "mistral", "", None)
    (structure,) = json.loads(mistral.grammar(FORCED, ""))["structures"]
    assert structure["schema"] == SCHEMAS["run"]
    output = structure["begin"] + LS[1] + structure["end"]
    assert parse(mistral.parser(FORCED, ""), [output]).calls == (LS,)

    without_a_grammar = output_format(None, "pythonic", "", None)
    output = json.dumps({"name": "run", "parameters": {"cmd": "ls"}})
    grammar = xgrammar.Grammar.from_structural_tag(without_a_grammar.grammar(FORCED, ""))
    assert accepts(grammar, output)
    assert parse(without_a_grammar.parser(FORCED, ""), [output]).calls == (LS,)


def test_every_name_of_sglangs_passes_plain_text_on():
    # These two are described by a tokenizer's files.
    for name in FunctionCallParser.ToolCallParserEnum.keys() - {"response_template", "beam"}:
        parser = output_format(None, name, "", None).parser(Tools(SCHEMAS), "")
        assert parse(parser, ["Hello."]) == Answer(text="Hello."), name
