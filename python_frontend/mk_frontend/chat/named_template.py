"""The templates built into SGLang, such as `--chat-template chatml`. They are not Jinja."""

from types import SimpleNamespace

from sglang.srt.parser.conversation import chat_templates, generate_chat_conv

from mk_frontend.chat.conversation import Json
from mk_frontend.chat.jinja import Render


def named_template(name: str) -> tuple[Render, list[str]]:
    """Also returns the strings that end an answer."""

    def render(variables: Json) -> str:
        messages = [SimpleNamespace(**message) for message in variables["messages"]]
        conversation = generate_chat_conv(SimpleNamespace(messages=messages), name)
        if not variables["add_generation_prompt"]:
            conversation.messages.pop()
        return conversation.get_prompt()

    stop = chat_templates[name].stop_str or []
    return render, [stop] if isinstance(stop, str) else list(stop)
