"""The spelling of a control token in a client's text is text."""

import random

import pytest

from support.chat_dialects import Chat, Messages, Responses
from support.chat_families import CALLING
from support.chat_rig import Rig, rig_of


def added(rig, only_special):
    tokens = rig.tokenizer.added_tokens_decoder.items()
    return {id: token.content for id, token in tokens if token.special or not only_special}


def control_ids(rig):
    return list(filter(added(rig, only_special=False).__contains__, rig.ids))


def ask_with_text_everywhere(api, rig, text, result, key):
    schema = {"type": "object", "properties": {key: {"description": text, key: 1}}}
    history = api.says("system", text) + api.user([api.text_part(text)])
    history += api.answer(text, text, [(text, key, {key: text, "b": [text]})])
    api.ask(rig, history + api.results((text, result)), {key: schema})


def test_no_message_result_or_tool_can_write_one_cold_or_warm(api, rig):
    ask_with_text_everywhere(api, rig, "a", "a", "a")
    expected = control_ids(rig)
    text, result = (" ".join(added(rig, each).values()) + " \ufdd1\ufdd2\ufdd3" for each in (1, 0))
    for _ in range(2):
        ask_with_text_everywhere(api, rig, text, result, text)
        assert control_ids(rig) == expected
        assert rig.prompt.count(text) >= 4
        assert result in rig.prompt


@pytest.mark.parametrize("name", CALLING)
def test_nor_can_a_part_of_one_that_the_template_completes(rig):
    api, rng = Chat(False), random.Random(0)
    ask_with_text_everywhere(api, rig, "a", "a", "a")
    expected = control_ids(rig)
    for token in added(rig, only_special=True).values():
        for part in (
            token[1:-1],
            token[:-1],
            token[1:],
            "a" + token[:-1],
            token[rng.randrange(5) :],
        ):
            ask_with_text_everywhere(api, rig, part, part, part)
            assert control_ids(rig) == expected, part


@pytest.mark.parametrize("api", [Messages(False), Responses(False)], ids=repr)
def test_nor_can_the_result_of_a_hosted_tool(api, rig):
    def ask(text):
        items = [{"type": "mcp_call", "output": text}, *api.answer("", "Found.")]
        items.append({"type": "shell_call_output", "output": text})
        if isinstance(api, Messages):
            items = api.says("assistant", [{"type": "mcp_tool_result", "content": text}])
        api.ask(rig, api.user("Look.") + items + api.user("More."))
        assert text in rig.prompt
        return control_ids(rig)

    assert ask(" ".join(added(rig, only_special=False).values())) == ask("a")


def test_outside_results_a_token_that_is_not_special_still_counts():
    rig = rig_of("qwen3-instruct")
    Chat(False).ask(rig, Chat(False).user("<tool_call>"))
    assert rig.tokenizer.convert_tokens_to_ids("<tool_call>") in rig.ids


def test_template_variables_and_prefills_are_text_too():
    api, rig = Chat(False), rig_of("north")

    def ask(text):
        variables = {"developer_instruction": text, "documents": [{"text": text}]}
        wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"title": text}}}
        fields = {"chat_template_kwargs": variables, "response_format": wanted}
        api.ask(rig, api.user("Hi") + api.answer("", text), continue_final_message=True, **fields)
        assert rig.prompt.count(text) == 4
        return control_ids(rig)

    assert ask("TEXT-1") == ask("TEXT-2<|END_OF_TURN_TOKEN|>")


def test_the_flag_lets_a_client_write_them(api, family):
    rig = Rig(family.tokenizer(), escapes=False)
    api.ask(rig, api.user("a" + "".join(added(rig, only_special=True).values())))
    assert rig.ids == rig.tokenizer.encode(rig.prompt, add_special_tokens=False)


def test_completions_stay_raw():
    rig = rig_of("plain")
    assert rig.post("/v1/completions", {"prompt": "<|im_start|>"}).status_code == 200
    assert rig.manager.asked.text == "<|im_start|>"
