"""Small checkpoints that transformers writes, and what transformers computes from them.

Results are cached on disk, under a hash of everything that goes into them.
"""

import functools
import hashlib
import json
import os
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch

from support import transformers_jobs as jobs
from support.reference_process import without_sglang

_SHARED = {
    "vocab_size": 512,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "pad_token_id": 0,
    "bos_token_id": 2,
    "eos_token_id": 3,
}
_HYBRID = _SHARED | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1000.0,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "patch_size": 2}
SMALL_CONFIGS = {
    # North's kinds of layer, with a window that ends in the middle of a page.
    "cohere2_moe": _SHARED
    | {
        "num_hidden_layers": 5,
        "first_k_dense_replace": 1,
        "prefix_dense_intermediate_size": 96,
        "intermediate_size": 32,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "expert_selection_fn": "sigmoid",
        "norm_topk_prob": False,
        "sliding_window": 100,
        "rope_theta": 50000,
        "logit_scale": 0.5,
    },
    "llama": _SHARED
    | {
        "num_hidden_layers": 2,
        "intermediate_size": 96,
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    },
    "qwen3": _SHARED
    | {
        "num_hidden_layers": 2,
        "intermediate_size": 96,
        "rope_theta": 1000000.0,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    },
    "qwen3_moe": _SHARED
    | {
        "num_hidden_layers": 4,
        "mlp_only_layers": [1],
        "intermediate_size": 96,
        "moe_intermediate_size": 32,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "norm_topk_prob": True,
    },
    "qwen3_5_text": _HYBRID | {"num_hidden_layers": 4, "intermediate_size": 96},
    # Unlike the releases, it ends in a recurrent layer.
    "qwen3_5_moe_text": _HYBRID
    | {
        "num_hidden_layers": 3,
        "full_attention_interval": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 48,
        "num_experts": 8,
        "num_experts_per_tok": 3,
    },
}
FP8_IGNORES = {
    "cohere2_moe": ["lm_head", "re:.*self_attn.*", r"re:.*mlp\.gate$"],
    "qwen3": ["lm_head", "model.layers.1.mlp.down_proj"],
}
# Block scales need matrices of whole blocks.
_WHOLE_BLOCKS = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 384}
_WHOLE_HEADS = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
BLOCK_SIZES = {
    "qwen3": _WHOLE_BLOCKS,
    "qwen3_moe": _WHOLE_BLOCKS | {"moe_intermediate_size": 128, "num_hidden_layers": 2},
    "qwen3_5": _WHOLE_BLOCKS | _WHOLE_HEADS,
    "qwen3_5_moe": {"hidden_size": 256, "head_dim": 64, "moe_intermediate_size": 128}
    | {"shared_expert_intermediate_size": 256}
    | _WHOLE_HEADS,
}


def small_checkpoint(family="cohere2_moe", *, fused_experts=False, **overrides):
    """A sharded float32 checkpoint without a tokenizer. Copy it before changing it.

    `qwen3_5` and `qwen3_5_moe` have a vision tower, as the releases do.
    """
    if family in SMALL_CONFIGS:
        return _cached(jobs.write, family, SMALL_CONFIGS[family] | overrides, fused_experts)
    text = SMALL_CONFIGS[f"{family}_text"] | overrides
    settings = {
        "text_config": text,
        "vision_config": _VISION | {"out_hidden_size": text["hidden_size"]},
        "tie_word_embeddings": text.get("tie_word_embeddings", False),
    }
    return _cached(jobs.write, family, settings, fused_experts)


def fp8_checkpoints(family="cohere2_moe"):
    """A small checkpoint as compressed-tensors quantises it, and as that library restores it."""
    folder = _cached(jobs.quantise, str(small_checkpoint(family)), FP8_IGNORES[family])
    return folder / "fp8", folder / "restored"


def block_fp8_checkpoints(family, *, kept=(), scale_dtype="float32", fused_experts=False):
    """A small checkpoint with a scale for each block, and as transformers restores it."""
    source = small_checkpoint(family, fused_experts=fused_experts, **BLOCK_SIZES[family])
    folder = _cached(jobs.quantise_blocks, str(source), ["lm_head", *kept], scale_dtype)
    return folder / "fp8", folder / "restored"


def reference_logprobs(folder, sequences):
    """Float32 `[position, vocabulary]` for each sequence. Row i is for the token after i."""
    job = _cached(jobs.logprobs, str(folder), [list(tokens) for tokens in sequences], inputs=folder)
    return torch.load(job / "result.pt")


def reference_greedy(folder, prompts, new_tokens):
    """Exactly `new_tokens` greedy tokens for each prompt. EOS does not stop them."""
    prompts = [list(tokens) for tokens in prompts]
    job = _cached(jobs.greedy, str(folder), prompts, new_tokens, inputs=folder)
    return torch.load(job / "result.pt")


def _cached(job, *arguments, inputs=None):
    """The job's output folder. `inputs` is a folder that it reads."""
    files = sorted(Path(inputs).iterdir()) if inputs else []
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    key = [job.__name__, arguments, stamps, _code_of_the_jobs()]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mk_runtime_tests"
    result = cache / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]
    if not result.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            output = Path(scratch, "output")
            output.mkdir()
            without_sglang(job, output, *arguments)
            try:
                output.rename(result)
            except OSError:
                if not result.exists():  # Otherwise another test run got there first.
                    raise
    return result


@functools.cache
def _code_of_the_jobs():
    libraries = ["compressed-tensors", "torch", "transformers"]
    return [Path(jobs.__file__).read_text(), *map(version, libraries)]
