"""North's format, case by case and against Cohere's own parser."""

import itertools
import json
import random

import pytest
from cohere_melody import PyFilter

from mk_frontend.chat.formats.north import END_TEXT, START_TEXT, START_THINKING
from mk_frontend.chat.parser import OutputFormat, Tools
from support.north_answers import ACTION, END_ACTION, THOUGHT, action, text
from support.parsing import Answer, gather, parse, parse_every_way

NORTH = OutputFormat("cohere_command4", "cohere_command4", "")
TOOLS = Tools({"run": {}, "look": {}})


def parser(thinking=True, tools=TOOLS, **options):
    return NORTH.parser(tools, START_THINKING + ("" if thinking else THOUGHT), **options)


def block(*calls):
    return f"{ACTION}{json.dumps(calls)}{END_ACTION}"


LS = ("run", {"cmd": "ls"})
LS_CALL = ("run", '{"cmd": "ls"}')
QUOTED = {"cmd": 'echo "}]<|END_ACTION|><|END_TEXT|>" \\'}
MENTIONS = f"{START_TEXT} and {END_TEXT} or {ACTION}, {THOUGHT}"
CASES = {
    "text": (f"hm{THOUGHT}{text(' Hi <b> ')}", Answer("hm", " Hi <b> ")),
    "bare JSON": (f'hm{THOUGHT}{{"a": "{END_TEXT}"}}', Answer("hm", f'{{"a": "{END_TEXT}"}}')),
    "still thinking": ("a <|b", Answer("a <|b")),
    "thinking left open": (f"hm{action(LS)}", Answer("hm", "", (LS_CALL,))),
    "thinking left open before text": (f"hm{text('Ok')}", Answer("hm", "Ok")),
    "a call in thinking": (f"{action(LS)}?{THOUGHT}{text('No')}", Answer(f"{action(LS)}?", "No")),
    "markers in text": (THOUGHT + text(MENTIONS), Answer("", MENTIONS)),
    "text, then a call": (f"{THOUGHT}{text('Ok')}\n{action(LS)}", Answer("", "Ok", (LS_CALL,))),
    "text left open": (f"{THOUGHT}{START_TEXT}Ok{action(LS)}", Answer("", "Ok", (LS_CALL,))),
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
    "the name last": (block({"parameters": LS[1], "tool_name": "run"}), Answer(calls=(LS_CALL,))),
    "misplaced names": (
        block(*({key: "run", "parameters": LS[1]} for key in ("name", "tool_call_id", "function"))),
        Answer(calls=(LS_CALL,) * 3),
    ),
    "no name, after a call": (
        block({"name": "run", "parameters": LS[1]}, {"tool_call_id": "1", "parameters": {}}),
        Answer("", ', {"tool_call_id": "1", "parameters": {}}]', (LS_CALL,)),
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
    "no JSON": (f"{THOUGHT}{ACTION}run ls{END_ACTION}", Answer(text="run ls")),
    "no calls": (f"{THOUGHT}{ACTION}[]{END_ACTION}", Answer()),
}


@pytest.mark.parametrize(("output", "expected"), CASES.values(), ids=CASES)
def test_cases_whole_and_split_at_every_place(output, expected):
    assert parse_every_way(parser, output) == expected


def test_every_way_to_split_a_marker():
    for cuts in itertools.product(["", "\0"], repeat=len(END_TEXT)):
        pieces = "".join(itertools.chain(*zip(cuts, END_TEXT, strict=True))).split("\0")
        assert parse(parser(thinking=False), ["a<", *pieces, "b"]) == Answer(text="a<b")


def test_without_thinking_the_output_is_the_answer():
    assert parse(parser(thinking=False), '{"a": 1}') == Answer(text='{"a": 1}')
    assert parse(parser(thinking=False), text("Hi")) == Answer(text="Hi")


def test_a_prefilled_answer_goes_on_inside_its_block():
    output = f" \n{END_TEXT}{action(LS)}"
    assert parse(parser(prefilled=True), output) == Answer("", " \n", (LS_CALL,))


def test_without_tools_an_action_is_text():
    answer = parse(parser(tools=Tools()), THOUGHT + action(LS))
    assert json.loads(answer.text)[0]["parameters"] == LS[1]


def test_thinking_that_is_not_separated_keeps_its_markers():
    answer = parse(parser(separate_reasoning=False), f"hm{THOUGHT}{action(LS)}")
    assert answer == Answer("", f"hm{THOUGHT}", (LS_CALL,))


def test_nothing_waits_for_the_end_of_its_block():
    assert gather(parser().feed("I wonder")).reasoning == "I wonder"
    assert gather(parser().feed(f"{THOUGHT}{START_TEXT}So far")).text == "So far"


def test_well_formed_answers_agree_with_melody():
    rng = random.Random(0)
    pieces = ["a", "<", "<|", "|>", '"', "\\", "{", "}", "]", ",", ":", "é", "🙂", " b", "\nc"]

    def words():
        return "x" + "".join(rng.choices(pieces, k=rng.randrange(6))) + "x"

    for _ in range(300):
        calls = [
            (rng.choice(["run", "look"]), {words(): rng.choice([words(), [{"k": words()}], None])})
            for _ in range(rng.randrange(4))
        ]
        output = words() + THOUGHT + (text(words()) if rng.random() < 0.5 or not calls else "")
        output += action(*calls) if calls else ""
        ours, theirs = parse(parser(), [output]), PyFilter.cmd4().process_full_text(output)
        assert (ours.reasoning, ours.text) == (theirs.reasoning, theirs.content or "")
        assert [(name, json.loads(arguments)) for name, arguments in ours.calls] == calls
        assert [(call.name, json.loads(call.arguments)) for call in theirs.tool_calls] == calls
