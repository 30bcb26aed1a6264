"""What Qwen and Llama write that their templates would not."""

import functools
import json

import pytest

from mk_frontend.chat.parser import OutputFormat, Tools
from support.parsing import Answer, gather, parse, parse_every_way

TOOLS = Tools({"run": {"properties": {"cmd": {"type": "string"}, "n": {"type": "integer"}}}})
LS = ("run", '{"cmd": "ls"}')
JSON = '<tool_call>\n{"name": "run", "arguments": {"cmd": "ls"}}\n</tool_call>'
FUNCTION = "<function=run>\n<parameter=cmd>\nls\n</parameter>\n</function>"
XML = f"<tool_call>\n{FUNCTION}\n</tool_call>"
LLAMA = '{"name": "run", "parameters": {"cmd": "ls"}}'
CALLS = {"qwen": JSON, "qwen3_coder": XML}


def parser(calls, prompt="assistant\n", tools=TOOLS, **options):
    return OutputFormat("qwen3", calls, "").parser(tools, prompt, **options)


def answer(calls, output, cut_off=False, **options):
    return parse_every_way(functools.partial(parser, calls, **options), output, cut_off)


@pytest.mark.parametrize(("calls", "call"), CALLS.items(), ids=CALLS)
class TestBothOfQwens:
    def test_a_call_in_thinking_counts_only_if_the_model_stops_there(self, calls, call):
        draft = f"I could run\n{call}"
        assert answer(calls, f"<think>\n{draft}\n</think>\n\nNo.") == Answer(draft, "No.")
        assert answer(calls, f"<think>\n{draft}", cut_off=True) == Answer(draft)
        assert answer(calls, f"<think>\n{draft}") == Answer("I could run", "", (LS,))

    def test_text_around_calls_is_kept(self, calls, call):
        output = f"One.\n{call}\nTwo.\n{call}\n"
        assert answer(calls, output) == Answer("", "One.\nTwo.", (LS, LS))

    def test_an_unknown_tool_is_passed_on(self, calls, call):
        assert answer(calls, call.replace("run", "rnu")).calls == (("rnu", LS[1]),)

    def test_without_tools_a_call_is_text(self, calls, call):
        assert answer(calls, call, tools=Tools()) == Answer(text=call)

    def test_a_call_that_stops_before_its_arguments_is_text(self, calls, call):
        begun = call[: call.index("run") + 3]
        assert answer(calls, begun, cut_off=True) == Answer(text=begun)

    def test_the_closing_tag_may_be_missing(self, calls, call):
        assert answer(calls, call.removesuffix("</tool_call>")) == Answer(calls=(LS,))


def test_only_the_start_of_an_answer_can_open_thinking():
    said = "Use <think> and </think>."
    assert answer("qwen", said) == Answer(text=said)
    assert answer("qwen", f"Hm.</think>{said}", prompt="<think>\n") == Answer("Hm.", said)
    assert answer("qwen", "<think>\nHm.", prompt="<think>\n") == Answer("Hm.")
    assert answer("qwen", "<think>", prefilled=True) == Answer(text="<think>")


@pytest.mark.parametrize("mention", ["`</think>`", '"</think>"', "a </think> tag"])
def test_a_mention_of_its_end_closes_thinking_only_if_nothing_else_does(mention):
    thought = f"It has {mention} here."
    assert answer("qwen", f"<think>\n{thought}\n</think>\n\nYes.") == Answer(thought, "Yes.")
    assert answer("qwen", f"<think>\n{thought}", cut_off=True) == Answer(thought)
    assert answer("qwen", f"<think>\n{thought}") == Answer(*thought.split("</think>"))


def as_call(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def with_value(value):
    return XML.replace("\nls\n", value)


TEXT = object()
CASES = [
    ("qwen", "Qwen wraps a call in `<tool_call>` tags.", TEXT),
    ("qwen", as_call('{"name": <function-name>, "arguments": <args-json-object>}'), TEXT),
    ("qwen", as_call('{"name": "run", "cmd": "ls"}'), TEXT),
    ("qwen", as_call('{"name": "\\ud800", "arguments": {}}'), TEXT),
    ("qwen", as_call('{"name": "run"}'), Answer(calls=(("run", "{}"),))),
    ("qwen", as_call(json.dumps({"arguments": LS[1], "name": "run"})), Answer(calls=(LS,))),
    ("qwen", JSON.replace("\n", ""), Answer(calls=(LS,))),
    ("qwen", JSON.replace("}}", "}"), Answer(calls=(LS,))),
    ("qwen", JSON.replace("}}", ""), Answer("", "", (("run", '{"cmd": "ls"\n'),), {0})),
    ("qwen", f'<tool_call>{{"\n{JSON}', Answer("", '<tool_call>{"', (LS,))),
    ("qwen", JSON.replace("}}", '}, "id": "a", "why": 1}'), Answer(calls=(LS,))),
    ("qwen", JSON.replace("}}", '}, "n": 2}'), Answer(calls=(("run", LS[1] + ', "n": 2}'),))),
    ("qwen", as_call('{"name": "run", "n": 2, "arguments": {}}'), TEXT),
    ("qwen3_coder", "Qwen wraps a call in `<tool_call>` tags.", TEXT),
    ("qwen3_coder", "Write <function=run> first.", TEXT),
    ("qwen3_coder", "Write `" + FUNCTION.replace("\n", "") + "` to list.", TEXT),
    ("qwen3_coder", FUNCTION.replace("run", "rnu"), TEXT),
    ("qwen3_coder", XML.replace("</parameter>", "</parameter> "), Answer(calls=(LS,))),
    ("qwen3_coder", f"Reading.\n\n{FUNCTION}\n</tool_call>", Answer("", "Reading.", (LS,))),
    ("qwen3_coder", XML.replace("\n", ""), Answer(calls=(LS,))),
    ("qwen3_coder", with_value("\n"), Answer(calls=(("run", '{"cmd": ""}'),))),
    (
        "qwen3_coder",
        with_value("\n</parameter>\na</parameter>\n</function>\n"),
        Answer(calls=(("run", '{"cmd": "</parameter>\\na</parameter>\\n</function>"}'),)),
    ),
    ("llama3", '{"name": "Ada", "born": 1815}', TEXT),
    ("llama3", '{"name": "run"}', TEXT),
    ("llama3", '{"name": "GPT", "parameters": {"layers": 12}, "year": 2018}', TEXT),
    ("llama3", f"A call looks like {LLAMA}", TEXT),
    ("llama3", "<|python_tag|>print(1)", TEXT),
    ("llama3", f"Now.<|python_tag|>{LLAMA}", Answer("", "Now.", (LS,))),
    ("llama3", f"<|python_tag|>{LLAMA}; {LLAMA}\n{LLAMA}", Answer(calls=(LS,) * 3)),
    ("llama3", f"{LLAMA}; that is all", Answer("", "; that is all", (LS,))),
    ("llama3", '{"type": "function", ' + LLAMA[1:], Answer(calls=(LS,))),
]


@pytest.mark.parametrize(("calls", "output", "expected"), CASES)
def test_cases_whole_and_split_at_every_place(calls, output, expected):
    assert answer(calls, output) == (Answer(text=output) if expected is TEXT else expected)


def test_a_brace_and_a_comma_after_a_forgotten_escape_do_not_end_the_arguments():
    ((_, arguments),) = answer("qwen", JSON.replace("ls", 'f("}, 2)')).calls
    assert arguments.startswith('{"cmd": "f("}, 2)"}')


def test_llamas_answer_in_json_streams():
    assert gather(parser("llama3").feed('{"title": "So far')).text == '{"title": "So far'


LONG = "word " * 100
DEFINITIONS = {
    "Depth": {"type": "integer"},
    "a/b": {"type": "array"},
    "Loop": {"$ref": "#/$defs/Loop"},
}
OPTIONAL_STRING = {"anyOf": [{"type": "string"}, {"type": "null"}]}


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, ' {"a": 1}\n', ' {"a": 1}\n'),
        ({"type": "integer"}, "twenty", "twenty"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "[1, 2", "[1, 2"),
        ({"type": "array"}, json.dumps([LONG]), [LONG]),
        ({"type": ["string", "number"]}, "3", 3),
        ({"type": ["string", "array"]}, json.dumps([LONG]), [LONG]),
        ({"type": ["string", "array"]}, f"[link] {LONG}", f"[link] {LONG}"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"const": 1}, "1", 1),
        ({"$ref": "#/$defs/Depth"}, "3", 3),
        ({"allOf": [{"$ref": "#/$defs/a~1b"}]}, "[]", []),
        ({"$ref": "#/$defs/Loop"}, "3", 3),
        ({"$ref": "#/nowhere", "type": [{}], "anyOf": 7}, "a", "a"),
        (OPTIONAL_STRING, "None", None),
        (OPTIONAL_STRING, "3", "3"),
        (OPTIONAL_STRING, '"a"', '"a"'),
        (OPTIONAL_STRING, LONG, LONG),
        ({}, '{"a": 1}', {"a": 1}),
    ],
)
def test_an_xml_value_takes_its_type_from_the_schema(schema, written, value):
    tools = Tools({"run": {"properties": {"cmd": schema}, "$defs": DEFINITIONS}})
    output = with_value(f"\n{written}\n")
    for chunks in (output, [output]):
        ((_, arguments),) = parse(parser("qwen3_coder", tools=tools), chunks).calls
        assert arguments == json.dumps({"cmd": value})
