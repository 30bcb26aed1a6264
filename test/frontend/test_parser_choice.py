"""The templates are sketches, with just the markers of each family's own."""

import json

import pytest

from mk_frontend.chat.parser_choice import parsers_for, template_text

PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n"
CALL = '{"name": "run", "arguments": {"cmd": "ls"}}'
HERMES = f"<tool_call>\n{CALL}\n</tool_call>"
XML = "<tool_call>\n<function=run>\n<parameter=cmd>\nls\n</parameter>\n</function>\n</tool_call>"
SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>"
FAMILIES = {
    "Qwen3": (HERMES + PROMPT + SWITCH, f"<think>Hm.</think>{HERMES}", "Hm."),
    "Qwen3 Thinking": (HERMES + PROMPT + "<think>\n", f"Hm.</think>{HERMES}", "Hm."),
    "Qwen3 Instruct": ("<think></think>" + HERMES + PROMPT, HERMES, None),
    "Qwen3-Coder": (XML + PROMPT, XML, None),
    "Llama 3": ("Environment: ipython", CALL.replace("arguments", "parameters"), None),
}


@pytest.mark.parametrize(("template", "output", "thought"), FAMILIES.values(), ids=FAMILIES)
def test_sglangs_chosen_parsers_read_the_familys_output(template, output, thought):
    from sglang.srt.entrypoints.openai.protocol import Tool
    from sglang.srt.function_call.function_call_parser import FunctionCallParser
    from sglang.srt.parser.reasoning_parser import ReasoningParser

    chosen, found = parsers_for(template), None
    if chosen["reasoning_parser"]:
        found, output = ReasoningParser(chosen["reasoning_parser"]).parse_non_stream(output)
    assert found == thought
    schema = {"type": "object", "properties": {"cmd": {"type": "string"}}}
    tools = [Tool(function={"name": "run", "parameters": schema})]
    _, (call,) = FunctionCallParser(tools, chosen["tool_call_parser"]).parse_non_stream(output)
    assert (call.name, json.loads(call.parameters)) == ("run", {"cmd": "ls"})


def test_a_plain_template_gets_no_parser():
    assert set(parsers_for(PROMPT).values()) == {None}


def test_the_template_is_the_one_that_will_be_rendered(tmp_path):
    assert template_text(tmp_path, None) == ""
    (tmp_path / "tokenizer_config.json").write_text('{"chat_template": "old"}')
    assert template_text(tmp_path, None) == "old"
    (tmp_path / "chat_template.jinja").write_text("new")
    assert template_text(tmp_path, None) == "new"
    (tmp_path / "own.jinja").write_text("own")
    assert template_text(tmp_path, str(tmp_path / "own.jinja")) == "own"
    assert template_text(tmp_path, "chatml") == ""
