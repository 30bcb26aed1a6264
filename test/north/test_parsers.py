"""North's parsers, chained as SGLang chains them, against Cohere's own and against themselves."""

import itertools
import json
import random
from typing import NamedTuple

import pytest
import xgrammar
from cohere_melody import PyFilter
from sglang.srt.entrypoints.openai.protocol import Tool, ToolChoice
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.parser.reasoning_parser import ReasoningParser
from xgrammar.testing import _is_grammar_accept_string as accepts

from mk_frontend.chat.north import PARSER_NAME
from mk_frontend.chat.north.markers import Marker
from mk_frontend.sglang_compat.north_parsers import install_parsers
from support.north_answers import ACTION, END_ACTION, THOUGHT, action, text

install_parsers()

COMMAND = {"type": "object", "properties": {"cmd": {"type": "string"}}, "required": ["cmd"]}
TOOLS = [
    Tool(function={"name": "run", "parameters": COMMAND, "strict": True}),
    Tool(function={"name": "look"}),
]


class Answer(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: tuple = ()
    unfinished: frozenset = frozenset()


def parsers(thinking, tools, stream_reasoning=True):
    first = ReasoningParser(
        PARSER_NAME, stream_reasoning, thinking, tool_call_parser_active=bool(tools)
    )
    return first, FunctionCallParser(tools, PARSER_NAME)


def whole(output, thinking=True, tools=TOOLS):
    first, second = parsers(thinking, tools, stream_reasoning=False)
    reasoning, content = first.parse_non_stream(output)
    content, calls = second.parse_non_stream(content)
    calls = tuple((call.name, call.parameters) for call in calls)
    return Answer(reasoning, content, calls, second.detector.incomplete_tool_call_indices)


def streamed(pieces, thinking=True, tools=TOOLS, finish=True, **options):
    first, second = parsers(thinking, tools, **options)
    thoughts = [first.parse_stream_chunk(segment) for segment in pieces]
    thoughts += [first.parse_stream_end()] if finish else []
    rest = [second.parse_stream_chunk(content) for _, content in thoughts]
    rest += [second.parse_stream_end()] if finish else []
    calls = []
    for delta in (delta for _, deltas in rest for delta in deltas):
        if delta.name:
            calls.append([delta.name, ""])
        assert delta.tool_index == len(calls) - 1
        calls[-1][1] += delta.parameters
    return Answer(
        "".join(thought for thought, _ in thoughts),
        "".join(content for content, _ in rest),
        tuple(map(tuple, calls)),
        second.detector.incomplete_tool_call_indices,
    )


LS = ("run", {"cmd": "ls"})
LS_CALL = ("run", '{"cmd": "ls"}')
QUOTED = {"cmd": 'echo "}]<|END_ACTION|><|END_TEXT|>" \\'}
CASES = {
    "text": (f"hm{THOUGHT}{text(' Hi <b> ')}", Answer("hm", " Hi <b> ")),
    "bare JSON": (f'hm{THOUGHT}{{"a": 1}}', Answer("hm", '{"a": 1}')),
    "still thinking": ("a <|b", Answer("a <|b")),
    "thinking left open": (f"hm{action(LS)}", Answer("hm", "", (LS_CALL,))),
    "text, then a call": (f"{THOUGHT}{text('Ok')}\n{action(LS)}", Answer("", "Ok", (LS_CALL,))),
    "a call, then text": (f"{THOUGHT}{action(LS)}\n{text('Ok')}", Answer("", "Ok", (LS_CALL,))),
    "one tool twice": (THOUGHT + action(LS, LS), Answer(calls=(LS_CALL, LS_CALL))),
    "two blocks": (THOUGHT + action(LS) * 2, Answer(calls=(LS_CALL, LS_CALL))),
    "no arguments": (THOUGHT + action(("look", {})), Answer(calls=(("look", "{}"),))),
    "null arguments": (THOUGHT + action(("look", None)), Answer(calls=(("look", "{}"),))),
    "arguments in a string": (THOUGHT + action(LS_CALL), Answer(calls=(LS_CALL,))),
    "an unknown tool": (THOUGHT + action(("rnu", {})), Answer(calls=(("rnu", "{}"),))),
    "markers in an argument": (
        THOUGHT + action(("run", QUOTED)),
        Answer(calls=(("run", json.dumps(QUOTED)),)),
    ),
    "the name last": (
        f'{ACTION}[{{"parameters": {{"cmd": "ls"}}, "tool_name": "run"}}]{END_ACTION}',
        Answer(calls=(LS_CALL,)),
    ),
    "cut off": (
        THOUGHT + action(LS, ("run", {"cmd": "rm -r build/old"})).partition("/old")[0],
        Answer(calls=(LS_CALL, ("run", '{"cmd": "rm -r build')), unfinished={1}),
    ),
    "cut off before the arguments": (THOUGHT + action(LS).partition('{"cmd')[0], Answer()),
    "a string left open": (
        THOUGHT + action(LS).replace('ls"}}\n]', "ls"),
        Answer(calls=(("run", '{"cmd": "ls'),), unfinished={0}),
    ),
    "no JSON": (f"{THOUGHT}{ACTION}run ls{END_ACTION}", Answer(content="run ls")),
    "no calls": (f"{THOUGHT}{ACTION}[]{END_ACTION}", Answer()),
}


@pytest.mark.parametrize(("output", "expected"), CASES.values(), ids=CASES)
def test_cases_whole_and_split_at_every_place(output, expected):
    assert whole(output) == expected
    assert streamed(output) == expected
    assert streamed(output, stream_reasoning=False) == expected
    for cut in range(len(output)):
        assert streamed([output[:cut], output[cut:]]) == expected


def test_every_way_to_split_a_marker():
    marker = Marker.END_TEXT.value
    for cuts in itertools.product(["", "\0"], repeat=len(marker)):
        pieces = "".join(itertools.chain(*zip(cuts, marker, strict=True))).split("\0")
        assert streamed(["a<", *pieces, "b"], thinking=False) == Answer(content="a<b")


def test_without_thinking_the_output_is_the_answer():
    assert whole('{"a": 1}', thinking=False) == Answer(content='{"a": 1}')
    assert whole(text("Hi"), thinking=False) == Answer(content="Hi")


def test_without_tools_an_action_is_text():
    content = whole(THOUGHT + action(LS), tools=[]).content
    assert json.loads(content)[0]["parameters"] == LS[1]


def test_nothing_waits_for_the_end_of_its_block():
    assert streamed(["I wonder"], finish=False).reasoning == "I wonder"
    begun = THOUGHT + action(("run", {"cmd": "first line, second line"}))
    begun = begun.partition(" second")[0]
    assert streamed(begun, finish=False).calls == (("run", '{"cmd": "first line,'),)


WORDS = ["a", "<", "<|", "|>", '"', "\\", "{", "}", "]", ",", ":", "é", "🙂", " b", "\nc"]


def random_answer(rng):
    def words():
        return "x" + "".join(rng.choices(WORDS, k=rng.randrange(6))) + "x"

    calls = [
        (rng.choice(["run", "look"]), {words(): rng.choice([words(), [1, {"k": words()}], None])})
        for _ in range(rng.randrange(4))
    ]
    content = words() if rng.random() < 0.5 or not calls else ""
    reasoning = words()
    blocks = (text(content) if content else "") + (action(*calls) if calls else "")
    return reasoning + THOUGHT + blocks, reasoning, content, calls


def random_pieces(rng, output):
    cuts = sorted(rng.choices(range(len(output) + 1), k=rng.choice([1, 5, 40])))
    return [output[start:end] for start, end in itertools.pairwise([0, *cuts, len(output)])]


def test_well_formed_answers_agree_with_melody():
    rng = random.Random(0)
    for _ in range(300):
        output, *meant = random_answer(rng)
        ours = whole(output)
        calls = [(name, json.loads(arguments)) for name, arguments in ours.calls]
        assert [ours.reasoning, ours.content, calls] == meant
        theirs = PyFilter.cmd4().process_full_text(output)
        assert (ours.reasoning, ours.content) == (theirs.reasoning, theirs.content or "")
        assert calls == [(call.name, json.loads(call.arguments)) for call in theirs.tool_calls]


def test_a_call_that_is_cut_off_anywhere_is_whole_or_not_json():
    rng = random.Random(1)
    for _ in range(30):
        output, _, _, meant = random_answer(rng)
        for end in range(len(output)):
            answer = whole(output[:end])
            for index, (name, arguments) in enumerate(answer.calls):
                if index in answer.unfinished:
                    with pytest.raises(ValueError):
                        json.loads(arguments)
                else:
                    assert (name, json.loads(arguments)) == meant[index]


def test_any_output_streams_to_its_whole_answer_however_it_is_split():
    rng = random.Random(2)
    markers = [marker.value for marker in Marker]
    for _ in range(1500):
        output = random_answer(rng)[0]
        damage = rng.choices([*markers, *WORDS, " ", "\n"], k=rng.randrange(4))
        for junk in damage:
            at = rng.randrange(len(output))
            output = output[:at] + junk + output[at + rng.randrange(2) :]
        output = output[: rng.choice([None, rng.randrange(len(output))])]
        thinking, tools = rng.random() < 0.8, rng.choice([TOOLS, TOOLS, []])
        answer = whole(output, thinking, tools)
        assert streamed(random_pieces(rng, output), thinking, tools) == answer, output
        if not damage:
            assert not any(marker in repr(answer) for marker in markers)


@pytest.mark.parametrize(
    ("choice", "parallel", "output", "allowed"),
    [
        ("required", True, action(LS, ("look", {"at": [1]})), True),
        ("required", False, action(LS), True),
        ("required", False, action(LS, LS), False),
        ("required", True, text("No."), False),
        ("required", True, action(("run", {"cmd": 1})), False),
        ("required", True, action(("rnu", {})), False),
        (ToolChoice(function={"name": "look"}), True, action(("look", {})), True),
        (ToolChoice(function={"name": "look"}), True, action(LS), False),
        ("auto", True, text("No."), True),
        ("auto", True, text("Yes.") + action(LS, LS), True),
        ("auto", True, action(("run", {})), False),
    ],
)
def test_the_grammar_of_forced_and_strict_calls(choice, parallel, output, allowed):
    parser = FunctionCallParser(TOOLS, PARSER_NAME)
    assert parser.owns_tool_format()
    for thinking, before in [(False, ""), (True, f"hm{THOUGHT}")]:
        kind, tag = parser.get_structure_constraint(choice, parallel, thinking_mode=thinking)
        assert kind == "structural_tag"
        assert accepts(xgrammar.Grammar.from_structural_tag(tag), before + output) == allowed
