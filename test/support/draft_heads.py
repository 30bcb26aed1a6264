"""Small EAGLE heads for the small checkpoints, and what transformers' layers compute from them."""

import json
from pathlib import Path

from support import draft_jobs
from support.checkpoints import _cached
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
