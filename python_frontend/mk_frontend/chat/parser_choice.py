"""Which parsers fit a model, judging by its chat template, since a fine-tune may bring another.

SGLang's `auto` knows neither Llama's calls nor those of a Qwen3 without the thinking switch, and it
takes any mention of `<think>` to mean that every answer begins with thinking.
"""

import json
import re
from pathlib import Path

# The first of these texts that occurs in a template decides its format.
TOOL_CALL_SIGNS = {
    "<|START_ACTION|>": "cohere_command4",
    "<function=": "qwen3_coder",
    "<tool_call>": "qwen",
    "ipython": "llama3",
}
OPENS_THINKING = re.compile(r"<think>(?!.*</think>)", re.DOTALL)


def parsers_for(template: str) -> dict[str, str | None]:
    """The parsers' names, under the keys that SGLang's `ServerArgs` has for them."""
    _, has_prompt, generation_prompt = template.rpartition("add_generation_prompt")
    reasoning: str | None
    if "<|START_THINKING|>" in template:
        reasoning = "cohere_command4"
    elif "enable_thinking" in template:
        reasoning = "qwen3"
    elif has_prompt and OPENS_THINKING.search(generation_prompt):
        reasoning = "qwen3-thinking"
    else:
        reasoning = "qwen3" if "</think>" in template else None
    calls = next((name for sign, name in TOOL_CALL_SIGNS.items() if sign in template), None)
    return {"reasoning_parser": reasoning, "tool_call_parser": calls}


def template_text(tokenizer: Path, chosen: str | None) -> str:
    """The file of `--chat-template`, or else the tokenizer's. Empty for one built into SGLang."""
    path = Path(chosen) if chosen else tokenizer / "chat_template.jinja"
    if path.is_file():
        return path.read_text(encoding="utf-8", errors="replace")
    if chosen or not (path := tokenizer / "tokenizer_config.json").is_file():
        return ""
    settings = json.loads(path.read_bytes())
    return str(settings.get("chat_template") or "") if isinstance(settings, dict) else ""
