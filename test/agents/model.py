"""The test's end of the relay: it receives prompts, and answers in a family's format."""

import shutil

from transformers import AutoTokenizer

from benchmark import stand_in
from support.chat_families import FAMILIES
from support.real_models import real_path


def write_files(name, folder):
    """North gets the stand-in's tokenizer, and every Qwen gets Qwen3-Coder's."""
    template = real_path(FAMILIES[name].source)
    if name == "north":
        stand_in.write_model(folder, template)
        return
    coder = real_path("qwen3-coder-30b-a3b")
    for file in coder.iterdir():
        shutil.copyfile(file, folder / file.name)
    AutoTokenizer.from_pretrained(coder).backend_tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copyfile(template, folder / "chat_template.jinja")
    # A hybrid's own config names a vision tower, for which SGLang would take images.
    if (config := template.with_name("config.json")).exists():
        shutil.copyfile(config, folder / config.name)


class Model:
    def __init__(self, name, tokenizer, connection, log):
        self._family, self._tokenizer = FAMILIES[name], tokenizer
        self.connection, self.log = connection, log

    def decode(self, tokens):
        return self._tokenizer.decode(tokens)

    def answer(self, request, prompt, thought, text, calls=()):
        """Returns the answer's tokens."""
        if calls and self._family.calls == "north":
            text = ""  # Its template has no place for text beside calls.
        output = self._family.writes(thought, text, calls, prompt.count('", "tool_name": "'))
        tokens = self._tokenizer.encode(output, add_special_tokens=False)
        tokens.append(self._tokenizer.eos_token_id)
        self.connection.send((request, tokens))
        return tokens
