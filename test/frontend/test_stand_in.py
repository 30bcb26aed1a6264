import inspect
import json
import re

import pytest
from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from mk_runtime.models.config import read_spec
from support.paged import real_config
from support.real_models import NORTH_TEMPLATE, real_text
from support.servers import run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("north")
    assert run("benchmark.stand_in", folder).returncode == 0
    return folder


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def test_it_fits_the_config(folder, tokenizer):
    assert sorted(tokenizer.get_vocab().values()) == list(range(read_spec(folder).vocab_size))
    config = json.loads((folder / "config.json").read_text())
    expected = [config[f"{name}_token_id"] for name in ("bos", "pad", "eos")]
    assert tokenizer.encode("<PAD><|END_OF_TURN_TOKEN|>").ids == expected


def test_each_marker_of_the_template_is_one_token(folder, tokenizer):
    markers = set(re.findall(r"<\|\w+\|>", (folder / "chat_template.jinja").read_text()))
    assert len(markers) == 13
    assert all(len(tokenizer.encode(m, add_special_tokens=False)) == 1 for m in markers)


def test_text_survives_and_is_merged_into_longer_tokens(tokenizer):
    text = inspect.getsource(json.decoder) + "naïve 日本語 🙂\r\n\x00"
    tokens = tokenizer.encode(text).ids
    assert tokenizer.decode(tokens) == text
    assert len(text) / len(tokens) > 2


def test_only_the_high_bytes_are_not_text_by_themselves(tokenizer):
    texts = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size())])
    assert sum("\ufffd" in text for text in texts) == 128


@pytest.mark.parametrize("size", [1000, 151_936])
def test_another_model_gets_a_tokenizer_of_its_size(tmp_path, size):
    config = tmp_path / "other.json"
    config.write_text(json.dumps(real_config("qwen3-8b") | {"vocab_size": size}))
    assert run("benchmark.stand_in", tmp_path, "--config", config).returncode == 0
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert sorted(tokenizer.get_vocab().values()) == list(range(size))
    assert read_spec(tmp_path).vocab_size == size
    assert tokenizer.decode(tokenizer.encode("naïve words").ids) == "naïve words"


def test_a_checkpoint_is_not_overwritten(tmp_path):
    (tmp_path / "model.safetensors").touch()
    assert run("benchmark.stand_in", tmp_path).returncode != 0
    assert not (tmp_path / "config.json").exists()


def test_its_template_writes_an_answer_as_the_real_one_does(folder):
    def turns(template):
        calls = [{"id": name, "function": {"name": "f", "arguments": {"é": [1]}}} for name in "ab"]
        messages = [
            {"role": "user", "content": "Go."},
            {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": calls},
            {"role": "assistant", "reasoning_content": "So.", "content": "Done."},
        ]
        [text], _ = render_jinja_template(
            [messages], chat_template=template, add_generation_prompt=True
        )
        return text[text.index("<|USER_TOKEN|>") :]

    assert turns((folder / "chat_template.jinja").read_text()) == turns(real_text(NORTH_TEMPLATE))
