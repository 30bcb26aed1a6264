"""Each kind of output reaches the client whole, on every route and family that can write it."""

import json

import pytest

from support.chat_dialects import Messages
from support.chat_families import CALLING, FAMILIES

STRING = {"type": "string"}
TOOLS = {
    "save": {"type": "object", "properties": {"path": STRING, "body": STRING}},
    "find": {
        "type": "object",
        "properties": {"where": {"$ref": "#/$defs/Where"}, "depth": {"$ref": "#/$defs/Depth"}},
        "$defs": {"Where": {"type": "object"}, "Depth": {"anyOf": [{"type": "integer"}]}},
    },
}
FIND = "find", {"where": {"folder": "src"}, "depth": 3}
XML = [name for name in CALLING if FAMILIES[name].calls == "xml"]
calling = pytest.mark.parametrize("name", CALLING)


def answer(api, rig, output, tokens_a_step=1, **fields):
    rig.will_say(output, tokens_a_step)
    return api.ask(rig, api.user("Go."), TOOLS, **fields)


@calling
@pytest.mark.parametrize("tokens_a_step", [1, 2, 9])
def test_text_and_typed_calls_in_steps_of_any_size(api, rig, family, tokens_a_step):
    calls = [FIND, ("not_offered", {"path": "a.py"})][: 1 if family.calls == "llama" else 2]
    said = answer(api, rig, family.writes("Hm.", "I will look.", calls), tokens_a_step)
    assert (said.reasoning, said.text) == ("Hm." if family.thinking else "", "I will look.")
    assert (said.parsed_calls, said.ending) == (calls, "calls")
    assert len(set(said.ids)) == len(calls)


@calling
def test_a_call_to_an_unknown_tool_is_passed_on(api, rig, family):
    call = "not_offered", {"path": "a.py"}
    assert answer(api, rig, family.writes("Hm.", "", [call])).parsed_calls == [call]


@calling
@pytest.mark.parametrize(
    "body",
    [
        "d = {'k': 'v'}",
        "<a><function>f</function></a>\n<b/>",
        "</tool_call> <|END_ACTION|> </think>",
        "a\n</parameter></function>\n</parameter> <parameter=path>\nb",
    ],
)
def test_quotes_and_markers_in_an_argument_arrive_unchanged(api, rig, family, body):
    call = "save", {"body": body, "path": "a"}
    assert answer(api, rig, family.writes("Hm.", "", [call])).parsed_calls == [call]


@calling
def test_a_marker_in_prose_is_prose(api, rig, family):
    text = "Qwen wraps a call in `<tool_call>` tags, and Llama writes {json}. That is all."
    said = answer(api, rig, family.writes("Hm.", text))
    assert (said.text, said.calls, said.ending) == (text, [], "stop")


@pytest.mark.parametrize("name", [name for name in CALLING if FAMILIES[name].thinking])
def test_a_call_that_is_drafted_in_thinking_stays_there(api, rig, family):
    thought = f"I could run\n{family.writes(None, '', [('save', {'path': 'a'})])}\nbut will look."
    said = answer(api, rig, family.writes(thought, "", [FIND]))
    assert (said.reasoning, said.parsed_calls) == (thought, [FIND])


@pytest.mark.parametrize("name", [name for name in CALLING if FAMILIES[name].thinking])
def test_thinking_may_mention_its_own_end(api, rig, family):
    thought = "The file spells `</think>`, and <|END_THINKING|> as well."
    said = answer(api, rig, family.writes(thought, "It does."))
    assert (said.reasoning, said.text) == (thought, "It does.")


@pytest.mark.parametrize("name", [name for name in CALLING if FAMILIES[name].thinking])
def test_a_stop_string_within_thinking_does_not_make_a_draft_a_call(api, rig, family):
    thought = f"I could run\n{family.writes(None, '', [FIND])}\nbut "
    said = answer(api, rig, family.writes(thought + "WAIT", "No."), **{api.stop: ["WAIT"]})
    assert (said.reasoning, said.calls) == (thought, [])


@pytest.mark.parametrize("name", [name for name in CALLING if name not in XML])
@pytest.mark.parametrize("written", ['{"body": "a\nb"}', '{"body": "print("}")"}', "[1]"])
def test_broken_arguments_arrive_as_written_and_never_as_other_ones(api, rig, family, written):
    output = family.writes("Hm.", "", [("save", written)], spell=str)
    said = answer(api, rig, output)
    if isinstance(api, Messages) and not api.stream:
        written = json.dumps({"INVALID_JSON": written})
    assert (said.text, said.calls) == ("", [("save", written)])


@calling
def test_a_long_argument_streams_and_a_cut_one_stays_invalid(api, rig, family):
    output = family.writes("Hm.", "", [("save", {"body": "one two three\n" * 40})])
    said = answer(api, rig, output, tokens_a_step=8)
    assert said.argument_pieces > 40 or not api.stream

    said = answer(api, rig, output, tokens_a_step=8, **{api.limit: 300})
    ((_, arguments),) = said.calls
    assert said.ending == "length"
    if isinstance(api, Messages) and not api.stream:
        assert arguments == "{}"
    else:
        assert arguments.startswith('{"body": "one two')
        with pytest.raises(json.JSONDecodeError):
            json.loads(arguments)


@calling
def test_a_call_that_the_model_breaks_off_is_not_offered_for_running(api, rig, family):
    output = family.writes("Hm.", "", [("save", {"body": "rm -r build/old"})])
    assert answer(api, rig, output.partition("/old")[0]).ending != "calls"


@pytest.mark.parametrize("name", XML)
def test_a_call_without_its_opener_arrives(api, rig, family):
    output = family.writes("Hm.", "Looking.", [FIND]).replace("<tool_call>\n", "")
    said = answer(api, rig, output)
    assert (said.text, said.parsed_calls) == ("Looking.", [FIND])


@pytest.mark.parametrize("name", ["north"])
@pytest.mark.parametrize("key", ["tool_call_id", "function"])
@pytest.mark.parametrize("before", [0, 1])
def test_norths_misplaced_name_is_recovered(api, rig, key, before):
    entries = [{"tool_call_id": "0", "tool_name": "find", "parameters": FIND[1]}] * before
    entries.append({key: "find", "parameters": FIND[1]})
    output = f"Hm.<|END_THINKING|><|START_ACTION|>{json.dumps(entries)}<|END_ACTION|>"
    assert answer(api, rig, output).parsed_calls == [FIND] * (before + 1)
