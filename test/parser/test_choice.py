"""The choice of parsers, by the models' real chat templates."""

import pytest

from mk_frontend.chat.parser import OutputFormat
from mk_frontend.chat.parser_choice import parsers_for, template_text
from support.real_models import real_text


@pytest.mark.parametrize(
    ("template", "reasoning", "calls"),
    [
        ("north-mini-code/chat_template.jinja", "cohere_command4", "cohere_command4"),
        ("templates/qwen3.jinja", "qwen3", "qwen"),
        ("templates/qwen3-instruct-2507.jinja", None, "qwen"),
        ("templates/qwen3-thinking-2507.jinja", "qwen3-thinking", "qwen"),
        ("templates/qwen3-coder.jinja", None, "qwen3_coder"),
        ("qwen3.8-27b/chat_template.jinja", "qwen3", "qwen3_coder"),
        ("templates/llama-3.2.jinja", None, "llama3"),
        ("templates/r1-distill-llama.jinja", "qwen3-thinking", None),
    ],
)
def test_each_family_gets_its_parsers(template, reasoning, calls):
    chosen = parsers_for(real_text(template))
    assert chosen == {"reasoning_parser": reasoning, "tool_call_parser": calls}


@pytest.mark.parametrize(
    ("template", "prompt", "thinks"),
    [
        ("{% if enable_thinking %}", "assistant\n", True),
        ("{% if enable_thinking %}", "<think>\n\n</think>\n\n", False),
        ("{% if add_generation_prompt %}<think>", "<think>\n", True),
        ("{{ content.split('</think>')[-1] }}", "assistant\n", False),
    ],
)
def test_a_grammar_waits_only_for_thinking_that_is_sure_to_come(template, prompt, thinks):
    chosen = parsers_for(template)
    assert chosen["reasoning_parser"]
    assert OutputFormat(**chosen, template=template).thinks(prompt) == thinks


def test_a_plain_template_gets_no_parser():
    assert set(parsers_for("{% if add_generation_prompt %}assistant").values()) == {None}


def test_the_template_is_the_one_that_will_be_rendered(tmp_path):
    assert template_text(tmp_path, None) == ""
    (tmp_path / "tokenizer_config.json").write_text('{"chat_template": "old"}')
    assert template_text(tmp_path, None) == "old"
    (tmp_path / "chat_template.jinja").write_text("new")
    assert template_text(tmp_path, None) == "new"
    (tmp_path / "own.jinja").write_text("own")
    assert template_text(tmp_path, str(tmp_path / "own.jinja")) == "own"
    assert template_text(tmp_path, "chatml") == ""
