"""An answer that is sent back renders to a prompt that extends the last one and its output."""

import functools
import json
import random

import pytest

from support.chat_dialects import Chat, Messages
from support.chat_families import CALLING, dumps

KINDS = {
    "text": "string",
    "flag": "boolean",
    "count": "number",
    "items": "array",
    "where": "object",
}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in KINDS.items()}}
TOOLS = {"edit": SCHEMA, "run": SCHEMA}
WORDS = [*"a\"'\\{}<🙂", "Grüße", "日本", "\\n", "[]", "<b>", "true", "12"]
MARKERS = ["`<tool_call>`", "</tool_call>", "a</parameter>", "<|END_ACTION|>"]
MARKERS += ["`<think>`", "`</think>`", "'<|END_THINKING|>'"]
SPELLINGS = [dumps, dumps, json.dumps, functools.partial(json.dumps, separators=(",", ":"))]


def prose(rng, markers=()):
    """Without blank space at its ends, which most templates trim."""
    chosen = rng.choices([*WORDS, *markers], k=6)
    words = [word + rng.choice(["", " ", "\n", "\n\n", "\t"]) for word in chosen]
    return "So " + "".join(words) + "."


def arguments(rng):
    text = rng.choice(["", " ", "\n"]) + prose(rng, MARKERS) + rng.choice(["", "\n", "</function>"])
    values = [text, rng.random() < 0.5, rng.choice([1, -2.5]), [text, None], {text: [1, {}]}]
    return dict(rng.sample(list(zip(KINDS, values, strict=True)), rng.randrange(len(KINDS))))


@pytest.mark.parametrize("name", CALLING)
@pytest.mark.parametrize("seed", range(4))
def test_each_turn_extends_the_last_prompt_and_output(api, rig, name, family, seed):
    rng, made = random.Random(f"{seed} {api} {name}"), 0
    is_off = family.can_stop_thinking and seed % 2
    fields = api.effort("none") if is_off else {}
    history, expected = api.says("system", prose(rng)) + api.user(prose(rng)), ""
    for _ in range(5):
        # Llama's template takes one call a turn, and Qwen3's drops thinking at a user's message.
        least = 1 if name in ("qwen3", "qwen3-thinking") else 0
        count = rng.randint(least, 1 if family.calls == "llama" else 3)
        calls = [(rng.choice(list(TOOLS)), arguments(rng)) for _ in range(count)]
        thinks = family.thinking and not is_off
        thought = rng.choice(["", prose(rng), prose(rng, MARKERS)]) if thinks else None
        text = prose(rng, MARKERS) if not calls or rng.random() < 0.5 else ""
        output = family.writes(thought, text, calls, made, rng.choice(SPELLINGS))
        rig.will_say(output, tokens_a_step=rng.randint(1, 30))
        said = api.ask(rig, history, TOOLS, **fields)
        assert (said.reasoning, said.text, said.parsed_calls) == (thought or "", text, calls)
        assert rig.prompt[: len(expected)] == expected
        assert rig.ids == rig.tokenizer.encode(rig.prompt, add_special_tokens=False)

        expected, made = rig.prompt + output, made + count
        results = api.results(*((id, prose(rng)) for id in said.ids))
        history += said.history + (results if calls else api.user(prose(rng)))


@pytest.mark.parametrize("name", ["qwen3"])
def test_thinking_that_came_as_text_goes_back_as_it_was(rig, family):
    api, history = Chat(False), Chat(False).user("Go.")
    rig.will_say(output := family.writes("Hm.", "", [("run", {})]))
    said = api.ask(rig, history, TOOLS, separate_reasoning=False)
    expected = rig.prompt + output
    api.ask(rig, history + said.history + api.results((said.ids[0], "a")), TOOLS)
    assert rig.prompt.startswith(expected)


@pytest.mark.parametrize("name", ["qwen3", "qwen3-coder", "qwen3.6"])
def test_blank_space_that_an_older_server_left_in_an_answer_changes_nothing(api, rig, family):
    history, call = api.user("Look."), ("run", {"text": "ls"})
    api.ask(rig, history, TOOLS)
    expected = rig.prompt + family.writes("Let me see.", "", [call])
    history += api.answer("\nLet me see.\n", "\n\n", [("c", *call)]) + api.results(("c", "a"))
    api.ask(rig, history, TOOLS)
    assert rig.prompt.startswith(expected)


@pytest.mark.parametrize("name", ["north", "qwen3", "llama-3.1"])
def test_a_raw_line_break_in_arguments_goes_back_as_it_was(rig, family):
    api, history = Chat(True), Chat(True).user("Go.")
    rig.will_say(output := family.writes("Hm.", "", [("run", '{"text": "a\nb"}')], spell=str))
    said = api.ask(rig, history, TOOLS)
    expected = rig.prompt + output
    api.ask(rig, history + said.history + api.results((said.ids[0], "a")), TOOLS)
    assert rig.prompt.startswith(expected)


@pytest.mark.parametrize("name", CALLING)
def test_arguments_that_the_client_changed_are_shown_as_changed(api, rig, family):
    rig.will_say(family.writes("Hm.", "", [("run", {"items": ["OLD", 1]})], spell=SPELLINGS[-1]))
    api.ask(rig, api.user("Go."), TOOLS)
    changed = api.answer("Hm.", "", [("c", "run", {"items": ["NEW", 1]})])
    api.ask(rig, api.user("Go.") + changed + api.results(("c", "a")), TOOLS)
    assert "NEW" in rig.prompt and "OLD" not in rig.prompt


@pytest.mark.parametrize("name", CALLING)
@pytest.mark.parametrize("added", [False, True])
def test_defaults_that_the_client_filled_in_are_not_shown(api, rig, family, added):
    properties = SCHEMA["properties"] | {"flag": {"type": "boolean", "default": False}}
    tools, written = {"edit": {"properties": properties}}, {"text": "a", "count": 1}
    rig.will_say(output := family.writes("Hm.", "", [("edit", written)]))
    api.ask(rig, api.user("Go."), tools)
    expected = rig.prompt + output
    sent = api.answer("Hm.", "", [("c", "edit", {"flag": added, "count": 1, "text": "a"})])
    api.ask(rig, api.user("Go.") + sent + api.results(("c", "a")), tools)
    assert rig.prompt.startswith(expected) == (added is False)


@pytest.mark.parametrize("name", CALLING)
@pytest.mark.parametrize("addendum", ["<system-reminder>Note.", "Attached media from tool result:"])
def test_an_addendum_to_a_result_keeps_the_earlier_thinking(api, rig, family, addendum):
    rig.will_say(output := family.writes("Hm.", "", [("run", {})]))
    said = api.ask(rig, api.user("Go."), TOOLS)
    expected, results = rig.prompt + output, api.results((said.ids[0], "a"))
    if isinstance(api, Messages):
        results[0]["content"].append(api.text_part(addendum))
    else:
        results += api.user([api.text_part(addendum), api.image])
    api.ask(rig, api.user("Go.") + said.history + results, TOOLS)
    assert rig.prompt.startswith(expected) and addendum in rig.prompt
