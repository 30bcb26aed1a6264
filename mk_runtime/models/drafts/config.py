"""Reads a draft model's config.json, and checks that it fits the target. It imports no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mk_runtime.errors import StartupError
from mk_runtime.models.config import read_config
from mk_runtime.models.drafts import cohere_eagle
from mk_runtime.models.fields import Fields
from mk_runtime.models.spec import ModelSpec

DRAFT_FLAG = "--speculative-draft-model-path"


def read_draft_spec(folder: Path, target: ModelSpec) -> ModelSpec:
    try:
        return draft_spec_from_config(read_config(folder), target)
    except StartupError as error:
        raise StartupError(f"{DRAFT_FLAG} {folder}: {error}") from None


def draft_spec_from_config(values: Mapping[str, Any], target: ModelSpec) -> ModelSpec:
    config = Fields(values)
    config.choice("architectures", [[cohere_eagle.ARCHITECTURE]])
    config.choice("hidden_act", ["silu", "swish"], "silu")
    config.forbid("quantization", "quantization_config")
    draft = cohere_eagle.describe(config, target)
    _check_fit(config, draft, target)
    return draft


def _check_fit(config: Fields, draft: ModelSpec, target: ModelSpec) -> None:
    """It shares the target's embedding and head, and its KV lies in the target's pages."""
    own, theirs = draft.attention, target.attention
    sizes = {
        "hidden_size": (draft.hidden_size, target.hidden_size),
        "vocab_size": (draft.vocab_size, target.vocab_size),
        "num_key_value_heads": (own.kv_heads, theirs.kv_heads),
        "head_dim": (own.head_size, theirs.head_size),
    }
    for name, (found, wanted) in sizes.items():
        if found != wanted:
            raise config.error(name, f"it must be {wanted} to fit the target model")
    if draft.window not in (None, target.window):
        raise config.error("sliding_window", f"the target model has {target.window or 'none'}")
    if own.query_heads % own.kv_heads:
        raise config.error("num_key_value_heads", "it must divide num_attention_heads")
