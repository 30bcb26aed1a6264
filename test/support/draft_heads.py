"""Draft models for the small checkpoints, and what transformers' layers compute from them."""

import json
from pathlib import Path

from support import draft_jobs, mtp_jobs, transformers_jobs
from support.checkpoints import BLOCK_SIZES, _cached, small_checkpoint
from support.reference_process import without_sglang

_SHARED = ["vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim"]


def small_head(target, **overrides):
    """Three sliding layers if the target has a window, as North's has, and else a full one."""
    theirs = json.loads(Path(target, "config.json").read_text())
    window = theirs.get("sliding_window")
    kinds = ["sliding_attention"] * 3 if window else ["full_attention"]
    config = {name: theirs[name] for name in _SHARED} | {"intermediate_size": 64}
    config |= {"num_hidden_layers": len(kinds), "layer_types": kinds, "rope_theta": 20000}
    config |= {"rms_norm_eps": 1e-5} | ({"sliding_window": window} if window else {})
    return _cached(draft_jobs.write_head, config | overrides)


def reference_chains(target, head, sequences, count):
    """Float32 `[sequence, guess, vocabulary]`."""
    return without_sglang(draft_jobs.chains, str(target), str(head), sequences, count)


def with_mtp(target):
    """A copy of a small hybrid that has an MTP layer."""
    return _cached(mtp_jobs.add_mtp_layer, str(target))


def block_fp8_with_mtp(family):
    """Such a copy with a scale for each block, and as transformers restores it."""
    source = with_mtp(small_checkpoint(family, **BLOCK_SIZES[family]))
    folder = _cached(transformers_jobs.quantise_blocks, str(source), ["lm_head"], "float32")
    return folder / "fp8", folder / "restored"


def reference_mtp_chains(folder, sequences, count):
    return without_sglang(mtp_jobs.chains, str(folder), sequences, count)
