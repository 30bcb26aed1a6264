"""The server's tokenizer against the `tokenizers` library's reading of the same file."""

import json

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from mk_frontend import tokenizer as tokens
from mk_frontend.errors import StartupError
from mk_frontend.sglang_compat.tokenizer_loader import load_tokenizer

# Its numbers, its decomposed accent and its last word each trip some class's own rules.
TEXT = "It's 1234567 cafe\N{COMBINING ACUTE ACCENT}s,\n\n  x_1 = y<SEP>"


def write(folder, **config):
    tokenizer = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(r"\d{1,3}|\s?\w+|\s+|."), "isolated")
    letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, letters])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(special_tokens=["<s>"], initial_alphabet=letters.alphabet())
    tokenizer.train_from_iterator([TEXT], trainer)
    expected = tokenizer.encode(TEXT).ids
    tokenizer.enable_truncation(3)  # As a training run may leave it.
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", **config}))
    return expected


@pytest.mark.parametrize("name", ["Cohere", "Qwen2", "Llama", "GPT2", "PreTrained", "Unheard"])
@pytest.mark.parametrize("suffix", ["Tokenizer", "TokenizerFast"])
def test_the_ids_are_those_of_tokenizer_json(tmp_path, name, suffix):
    expected = write(tmp_path, tokenizer_class=name + suffix)
    tokenizer = load_tokenizer(str(tmp_path))
    assert tokens.encode(tokenizer, [TEXT]) == [expected] == [tokenizer.encode(TEXT)]
    assert tokens.decode(tokenizer, [expected], True) == [TEXT] == [tokenizer.decode(expected)]


def test_a_first_token_that_only_the_config_asks_for_is_added(tmp_path):
    expected = write(tmp_path, tokenizer_class="LlamaTokenizerFast", add_bos_token=True)
    assert tokens.encode(load_tokenizer(str(tmp_path)), [TEXT]) == [[0, *expected]]


def test_a_tokenizer_that_loads_without_its_vocabulary_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_5"}')
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    (tmp_path / "vocab.json").write_text('{"a": 0}')
    (tmp_path / "merges.txt").write_text("")
    with pytest.raises(StartupError, match="no vocabulary"):
        load_tokenizer(str(tmp_path))
