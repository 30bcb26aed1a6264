"""Each family of models: its real chat template, its added tokens, and how it writes an answer."""

import json
import re
from dataclasses import dataclass

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from support.real_models import NORTH_TEMPLATE, real_text
from support.servers import REPOSITORY

PLAIN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
STRICT = (
    "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('Roles must alternate.') }}{% endif %}{% endfor %}" + PLAIN
)
_ORDINARY = re.compile(r"</?(think|tool_call|tool_response)>|<\|(START|END)_(?!OF)\w+\|>|<\|fim")
_TOKEN = re.compile(r"<\|\w+\|>|<\uff5c[^\uff5c]+\uff5c>|</?(?:think|tool_call|tool_response)>")


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Family:
    source: str
    """The template itself, or its file among the real models'."""
    calls: str | None
    """The format: north, json, xml or llama."""
    thinking: str | None = None
    """Who opens the thinking: the prompt or the model."""
    can_stop_thinking: bool = False

    @property
    def template(self):
        if self.source == "stand-in":
            return (REPOSITORY / "benchmark/stand_in.jinja").read_text()
        return self.source if "{%" in self.source else real_text(self.source)

    def tokenizer(self):
        """One token a byte, and the template's markers."""
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = Tokenizer(models.BPE({byte: id for id, byte in enumerate(alphabet)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        spelt = {"<BOS>", *_TOKEN.findall(self.template)}
        if self.calls == "xml":
            spelt |= {"<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"}
        backend.add_tokens(
            [AddedToken(t, special=not _ORDINARY.match(t), normalized=False) for t in sorted(spelt)]
        )
        return PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<BOS>", chat_template=self.template
        )

    def writes(self, thought="", text="", calls=(), first_call=0, spell=dumps):
        """The output. `calls` are names with arguments. `thought` is None if thinking is off."""
        if self.calls == "north":
            entries = ",".join(
                f'\n    {{"tool_call_id": "{n}", "tool_name": "{name}", '
                f'"parameters": {spell(given)}}}'
                for n, (name, given) in enumerate(calls, first_call)
            )
            return (
                ("" if thought is None else f"{thought}<|END_THINKING|>")
                + (f"<|START_TEXT|>{text}<|END_TEXT|>" if text or not calls else "")
                + (f"<|START_ACTION|>[{entries}\n]<|END_ACTION|>" if calls else "")
            )
        opening = ""
        if self.thinking and thought is not None:
            opening = ("<think>\n" if self.thinking == "model" else "") + f"{thought}\n</think>\n\n"
        written = [self._call(name, given, spell) for name, given in calls]
        if self.calls == "llama":
            return text + ("<|python_tag|>" if text and calls else "") + "; ".join(written)
        gap = "\n\n" if self.calls == "xml" else "\n"
        return opening + gap.join(filter(None, [text, "\n".join(written)]))

    def _call(self, name, given, spell):
        if self.calls == "llama":
            return f'{{"name": "{name}", "parameters": {spell(given)}}}'
        if self.calls == "json":
            return f'<tool_call>\n{{"name": "{name}", "arguments": {spell(given)}}}\n</tool_call>'
        values = {k: v if isinstance(v, str) else spell(v) for k, v in given.items()}
        body = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
        return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


FAMILIES = {
    "north": Family(NORTH_TEMPLATE, "north", "prompt", True),
    "stand-in": Family("stand-in", "north", "prompt", True),
    "qwen3": Family("templates/qwen3.jinja", "json", "model", True),
    "qwen3-instruct": Family("templates/qwen3-instruct-2507.jinja", "json"),
    "qwen3-thinking": Family("templates/qwen3-thinking-2507.jinja", "json", "prompt"),
    "qwen3-coder": Family("templates/qwen3-coder.jinja", "xml"),
    "qwen3.6": Family("qwen3.6-35b-a3b/chat_template.jinja", "xml", "prompt", True),
    "qwen3.8": Family("qwen3.8-27b/chat_template.jinja", "xml", "prompt", True),
    "llama-3.1": Family("templates/llama-3.1.jinja", "llama"),
    "llama-3.2": Family("templates/llama-3.2.jinja", "llama"),
    "r1-distill": Family("templates/r1-distill-llama.jinja", None, "prompt"),
    "plain": Family(PLAIN, None),
    "strict": Family(STRICT, None),
}
CALLING = [name for name, family in FAMILIES.items() if family.calls]
THINKING = [name for name, family in FAMILIES.items() if family.thinking]
