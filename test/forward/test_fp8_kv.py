"""An FP8 cache, against transformers with a cache that rounds what it stores."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from mk_runtime.errors import StartupError
from mk_runtime.forward.model import Forward
from mk_runtime.forward.ops.plain_ops import as_cached
from mk_runtime.models.checkpoint import load_weights
from mk_runtime.models.config import read_spec
from mk_runtime.models.quantization.fp8_rows import FP8
from support.checkpoints import small_checkpoint
from support.paged import PagedSequences, random_tokens

KV_SCHEME = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}


def scales_of(layer):
    """The keys' are small enough that some keys saturate."""
    return 0.004 * (1 + layer), 0.7 + layer


def with_kv_scales(folder, scales=scales_of):
    """As llm-compressor saves a model of which only the cache is quantised."""
    folder = shutil.copytree(small_checkpoint("qwen3"), folder)
    config = json.loads((folder / "config.json").read_text())
    scheme = {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": KV_SCHEME}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    tensors = load_file(shard := min(folder.glob("*.safetensors")))
    for layer in range(config["num_hidden_layers"]):
        key, value = scales(layer)
        tensors[f"model.layers.{layer}.self_attn.k_scale"] = torch.tensor(key)
        tensors[f"model.layers.{layer}.self_attn.v_scale"] = torch.tensor([value])
    save_file(tensors, shard)
    return folder


@torch.no_grad()
def transformers_logprobs(tokens, scales):
    from transformers import AutoModelForCausalLM, DynamicCache

    class RoundingCache(DynamicCache):
        def update(self, keys, values, layer, *args, **kwargs):
            pairs = zip((keys, values), scales(layer), strict=True)
            rounded = ((x / scale).clamp(-448, 448).to(FP8).float() * scale for x, scale in pairs)
            return super().update(*rounded, layer, *args, **kwargs)

    model = AutoModelForCausalLM.from_pretrained(small_checkpoint("qwen3"), dtype=torch.float32)
    cache = RoundingCache() if scales else None
    return model(torch.tensor([tokens]), past_key_values=cache).logits[0].log_softmax(1)


@pytest.mark.parametrize(
    ("has_scales", "dtype", "scales"),
    [(False, FP8, lambda layer: (1, 1)), (True, FP8, scales_of), (True, torch.float32, None)],
    ids=["no scales", "the checkpoint's scales", "scales without an FP8 cache"],
)
def test_logprobs(tmp_path, has_scales, dtype, scales):
    folder = with_kv_scales(tmp_path / "model") if has_scales else small_checkpoint("qwen3")
    spec = read_spec(folder)
    (tokens,), paged = random_tokens(spec, [140]), PagedSequences(spec, [140], dtype)
    forward = Forward(spec, load_weights(folder, spec, torch.float32, "cpu"), paged.pools)
    spans = [(0, 70), (70, 139), (139, 140)]
    found = torch.cat([forward.all_logits([paged.chunk(0, tokens[a:b], a)]) for a, b in spans])
    errors = (found.log_softmax(1) - transformers_logprobs(tokens, scales)).abs()
    # A value that lies on the edge between two FP8 numbers may round either way.
    assert errors.mean() < 1e-3
    if scales:
        assert (found.log_softmax(1) - transformers_logprobs(tokens, None)).abs().mean() > 1e-2


def test_values_saturate():
    values = torch.tensor([449, 1e30, -torch.inf, 1e-30])
    assert as_cached(values, FP8, 1.0).float().tolist() == [448, 448, -448, 0]


def test_a_scale_of_zero_is_named(tmp_path):
    folder = with_kv_scales(tmp_path / "model", lambda layer: (1.0, float(layer)))
    with pytest.raises(StartupError, match=r"layers\.0\.self_attn\.v_scale .* is not positive"):
        load_weights(folder, read_spec(folder), torch.float32, "cpu")
