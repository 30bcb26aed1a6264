"""The configs and checkpoints of Qwen's hybrids."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from mk_runtime.cache.groups import cache_groups
from mk_runtime.cache.states import state_bytes
from mk_runtime.errors import StartupError
from mk_runtime.forward.model import Forward
from mk_runtime.megakernel.geometry import Geometry
from mk_runtime.megakernel.support import why_shape_unsupported
from mk_runtime.models.checkpoint import load_weights
from mk_runtime.models.config import eos_token_ids, read_spec, spec_from_config
from mk_runtime.models.dummy import dummy_weights
from mk_runtime.models.loader.memory import weight_bytes
from support.checkpoints import block_fp8_checkpoints, small_checkpoint
from support.paged import BLOCK_SCHEME, PagedSequences, all_tensors, fp8_scheme, real_config

DENSE, EXPERTS = real_config("qwen3.8-27b"), real_config("qwen3.6-35b-a3b")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 262_144}


def with_text(config, **fields):
    return config | {"text_config": config["text_config"] | fields}


@pytest.mark.parametrize(("config", "kv_kib", "state_mb"), [(DENSE, 64, 157), (EXPERTS, 20, 66)])
def test_the_releases_need_this_much_for_a_token_and_for_a_sequence(config, kv_kib, state_mb):
    spec = spec_from_config(config)
    (group,) = cache_groups(spec, torch.bfloat16)
    assert (group.page_bytes / 64 / 1024, round(state_bytes(spec) / 1e6)) == (kv_kib, state_mb)
    assert len(spec.attention.rope.inverse_frequencies) == 32


def test_a_text_only_config_describes_the_same_model():
    assert spec_from_config(DENSE["text_config"]) == spec_from_config(DENSE)
    assert read_spec(small_checkpoint("qwen3_5")) == read_spec(small_checkpoint("qwen3_5_text"))


@pytest.mark.parametrize(
    "overrides", [{"text_config": {"rope_parameters": YARN}}, {"rope_scaling": YARN}], ids=str
)
def test_overrides_reach_the_language_model(tmp_path, overrides):
    (tmp_path / "config.json").write_text(json.dumps(DENSE))
    meant = with_text(DENSE, rope_parameters=DENSE["text_config"]["rope_parameters"] | YARN)
    spec = read_spec(tmp_path, overrides=overrides)
    assert spec == spec_from_config(meant) and spec.max_positions == 4 * 262_144
    assert eos_token_ids(tmp_path) == {248_044}


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("attn_output_gate", False),
        ("output_gate_type", "sigmoid"),
        ("hidden_act", "gelu"),
        ("layer_types", ["linear_attention"] * 40),
        ("layer_types", ["sliding_attention"] * 40),
        ("linear_num_key_heads", 5),
        ("linear_conv_kernel_dim", 1),
        ("norm_topk_prob", False),
        ("mlp_only_layers", [0]),
        ("rope_parameters", {"partial_rotary_factor": 2}),
        ("rope_parameters", {"partial_rotary_factor": 3 / 256}),
        ("hidden_size", None),
    ],
)
def test_what_we_do_not_implement_is_refused_by_name(field, value):
    with pytest.raises(StartupError, match=rf"^In config\.json, text_config\.{field}\b"):
        spec_from_config(with_text(EXPERTS, **{field: value}))


def test_the_megakernel_takes_the_released_shape():
    spec = spec_from_config(EXPERTS | {"quantization_config": BLOCK_SCHEME})
    assert why_shape_unsupported(Geometry(spec, 132)) is None


def test_an_ignore_list_may_name_the_nested_modules():
    ignored = ["model.language_model.layers.0.linear_attn.out_proj", "re:.*shared_expert"]
    spec = spec_from_config(EXPERTS | {"quantization_config": fp8_scheme(ignored)})
    assert sorted(spec.layers[0].formats) == ["down", "gate_up", "qkv"]


def test_the_vision_tower_and_the_draft_layer_stay_on_disk(tmp_path):
    folder = shutil.copytree(block_fp8_checkpoints("qwen3_5_moe")[0], tmp_path / "model")
    tensors = load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.ones(256, 512)}
    save_file(tensors, folder / "model.safetensors")
    assert any(name.startswith("model.visual.") for name in tensors)
    spec = read_spec(folder)
    held = sum(
        each.nbytes for each in all_tensors(load_weights(folder, spec, torch.float32, "cpu"))
    )
    own = [each for name, each in tensors.items() if "visual" not in name and "mtp" not in name]
    assert held == weight_bytes(spec, torch.float32) == sum(each.nbytes for each in own)


def test_random_weights_give_logits_that_depend_on_the_context():
    spec = read_spec(block_fp8_checkpoints("qwen3_5_moe")[0])
    paged = PagedSequences(spec, [100, 100])
    forward = Forward(spec, dummy_weights(spec, torch.float32, "cpu"), paged.pools)
    chunks = [paged.chunk(i, [*range(100 * i, 100 * i + 99), 5], 0) for i in range(2)]
    one, other = forward.all_logits(chunks)[[99, 199]]
    assert 2 < one.std() < 3 and 0.3 < (one - other).std() < 3
