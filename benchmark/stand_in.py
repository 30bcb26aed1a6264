"""Write a stand-in for North Mini Code, to serve with `--load-format dummy`.

The config is North's. The tokenizer is made up: a byte-level BPE of the same size, with North's
markers and the three ids that its config names. So is the chat template, which writes North's
format, unless --chat-template gives the real one.
With --config, it stands in for another model, and has no markers and no chat template.
"""

import argparse
import itertools
import json
import random
import shutil
import string
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from mk_runtime.errors import StartupError
from mk_runtime.models.config import spec_from_config
from mk_runtime.models.fields import read_json

DATA = Path(__file__).parent.parent / "test" / "data"
TEMPLATE = Path(__file__).with_suffix(".jinja")
VOCAB_SIZE = 262_144
PAD, BOS, EOS = "<PAD>", "<BOS_TOKEN>", "<|END_OF_TURN_TOKEN|>"
SPECIAL = {
    PAD: 0,
    "<UNK>": 1,
    BOS: 2,
    "<|START_OF_TURN_TOKEN|>": 255_000,
    EOS: 255_001,
    "<|USER_TOKEN|>": 255_002,
    "<|CHATBOT_TOKEN|>": 255_003,
    "<|SYSTEM_TOKEN|>": 255_004,
    "<|IMG_PATCH|>": 255_005,
}
# Not special, so that they stay in the decoded text, where the output parsers look for them.
BLOCK_MARKERS = {
    f"<|{edge}_{block}|>": token
    for token, (block, edge) in enumerate(
        itertools.product(["THINKING", "TEXT", "ACTION", "TOOL_RESULT"], ["START", "END"]), 255_006
    )
}
SPACE = "Ġ"  # as byte-level BPE spells it
TOKENIZER_CONFIG = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "clean_up_tokenization_spaces": False,
}


def write_model(folder: Path, template: Path = TEMPLATE) -> None:
    write_tokenizer(folder, template)
    shutil.copyfile(DATA / "north-mini-code.json", folder / "config.json")
    generation = {
        "pad_token_id": SPECIAL[PAD],
        "bos_token_id": SPECIAL[BOS],
        "eos_token_id": SPECIAL[EOS],
        "do_sample": True,
        "temperature": 1.0,
        "top_p": 0.95,
    }
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))


def write_other_model(folder: Path, config: Path) -> None:
    vocab_size = spec_from_config(read_json(config)).vocab_size
    folder.mkdir(parents=True, exist_ok=True)
    _plain_tokenizer(vocab_size, {}).save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "tokenizer_config.json").write_text(json.dumps(TOKENIZER_CONFIG))
    (folder / "config.json").write_bytes(config.read_bytes())


def write_tokenizer(folder: Path, template: Path = TEMPLATE) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "chat_template.jinja").write_bytes(template.read_bytes())
    _tokenizer().save(str(folder / "tokenizer.json"), pretty=False)
    config = TOKENIZER_CONFIG | {"pad_token": PAD, "bos_token": BOS, "eos_token": EOS}
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))


def _tokenizer() -> Tokenizer:
    tokenizer = _plain_tokenizer(VOCAB_SIZE, SPECIAL | BLOCK_MARKERS)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", special_tokens=[(BOS, SPECIAL[BOS])]
    )
    tokenizer.add_special_tokens(list(SPECIAL))
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in BLOCK_MARKERS])
    return tokenizer


def _plain_tokenizer(size: int, reserved: dict[str, int]) -> Tokenizer:
    single_bytes = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = _pieces(size - len(reserved) - len(single_bytes))
    free_ids = sorted(set(range(size)) - set(reserved.values()))
    vocab = reserved | dict(zip(single_bytes + pieces, free_ids, strict=False))
    # Merging the longest first, from a word's leading space, grows each piece letter by letter.
    ranked = sorted(pieces, key=lambda piece: (-len(piece), not piece.startswith(SPACE)))

    tokenizer = Tokenizer(models.BPE(vocab, [(piece[:-1], piece[-1]) for piece in ranked]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _pieces(count: int) -> list[str]:
    """ASCII only, so that each is whole text, and a stream of random ids is not held back."""

    def spell(*alphabets: str) -> list[str]:
        return ["".join(letters) for letters in itertools.product(*alphabets)]

    lower, letters = string.ascii_lowercase, string.ascii_letters
    pieces = [
        *spell(SPACE, letters + string.digits + string.punctuation),
        *spell(letters, letters),
        *spell(string.digits, string.digits),
        *spell(string.punctuation, string.punctuation),
        *spell(letters, lower, lower),
        *spell(SPACE, letters, lower),
        *spell(SPACE, lower, lower, lower),
        *(SPACE * length for length in range(2, 17)),
    ]
    words = spell(SPACE, lower, lower, lower, lower)
    more = min(max(count - len(pieces), 0), len(words))
    return (pieces + random.Random(0).sample(words, more))[: max(count, 0)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new or empty folder, or an earlier stand-in")
    model = parser.add_mutually_exclusive_group()
    model.add_argument(
        "--chat-template", type=Path, default=TEMPLATE, help="North's own, if at hand"
    )
    model.add_argument("--config", type=Path, help="another model's config.json")
    args = parser.parse_args()
    folder = args.folder
    try:
        if any(folder.glob("*.safetensors")):
            parser.error(f"{folder} holds a checkpoint, whose config and tokenizer would be lost")
        if args.config:
            write_other_model(folder, args.config)
        else:
            write_model(folder, args.chat_template)
    except OSError as error:
        parser.error(f"{error.filename}: {error.strerror}")
    except StartupError as error:
        parser.error(f"--config: {error}")
    print(f"python -m mk_runtime.launch_server --model-path {folder} --load-format dummy")


if __name__ == "__main__":
    main()
