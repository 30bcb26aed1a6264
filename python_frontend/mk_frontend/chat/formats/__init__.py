"""How each family of models writes thinking and tool calls, under SGLang's names for them."""

from mk_frontend.chat.formats import llama, north, qwen_json, qwen_xml, think_tags

THINKING_FORMATS = {
    "cohere_command4": north.THINKING,
    "qwen3": think_tags.OPTIONAL,
    "qwen3-thinking": think_tags.ALWAYS,
    "deepseek-r1": think_tags.ALWAYS,
}
CALL_FORMATS = {
    "cohere_command4": north.CALLS,
    "qwen": qwen_json.CALLS,
    "qwen25": qwen_json.CALLS,
    "hermes": qwen_json.CALLS,
    "qwen3_coder": qwen_xml.CALLS,
    "llama3": llama.CALLS,
}
