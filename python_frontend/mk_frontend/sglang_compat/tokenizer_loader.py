"""Loads a tokenizer so that its ids are those of tokenizer.json, in each of SGLang's processes.

For many values of `tokenizer_class`, transformers takes only the vocabulary from that file, and
builds the normaliser and the pre-tokenizer from its own idea of the class.
"""

import json
from pathlib import Path
from typing import Any

from sglang.srt.managers import detokenizer_manager, tokenizer_manager
from sglang.srt.utils.hf_transformers import attach_additional_stop_token_ids
from sglang.srt.utils.hf_transformers import tokenizer as sglang_loader
from transformers import PreTrainedTokenizerFast

from mk_frontend.errors import StartupError


def install_tokenizer_loader() -> None:
    tokenizer_manager.get_tokenizer = detokenizer_manager.get_tokenizer = load_tokenizer


def load_tokenizer(folder: str, trust_remote_code: bool = False, **options: Any) -> Any:
    config_path = Path(folder, "tokenizer_config.json")
    config = json.loads(config_path.read_bytes()) if config_path.is_file() else {}
    has_own_code = trust_remote_code and "auto_map" in config
    if has_own_code or not Path(folder, "tokenizer.json").is_file():
        tokenizer = sglang_loader.get_tokenizer(
            folder, trust_remote_code=trust_remote_code, **options
        )
        # Qwen3.5's class, for one, ignores vocab.json and loads without a vocabulary.
        if not tokenizer.encode("a", add_special_tokens=False):
            raise StartupError(f"The tokenizer in {folder} has no vocabulary. Add tokenizer.json.")
        return tokenizer
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, clean_up_tokenization_spaces=False)
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    if config.get("add_bos_token") is not None:  # DeepSeek asks for its first token only there.
        sglang_loader._fix_v5_add_bos_eos_token(tokenizer, folder)
    attach_additional_stop_token_ids(tokenizer)
    return tokenizer
