"""Thinking between `<think>` tags, as Qwen and DeepSeek write it."""

from mk_frontend.chat.formats.base import ThinkingFormat

OPTIONAL = ThinkingFormat("<think>", "</think>", padding="\n")
ALWAYS = ThinkingFormat("<think>", "</think>", padding="\n", always=True)
