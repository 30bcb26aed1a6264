"""Checkpoints with `quant_method: fp8`."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from mk_runtime.errors import StartupError
from mk_runtime.megakernel.geometry import Geometry
from mk_runtime.megakernel.support import why_shape_unsupported
from mk_runtime.models.checkpoint import load_weights
from mk_runtime.models.config import read_spec, spec_from_config
from mk_runtime.models.dummy import dummy_weights
from mk_runtime.models.loader.memory import weight_bytes
from support.checkpoints import block_fp8_checkpoints
from support.paged import BLOCK_SCHEME, all_tensors, real_config

DOWN = "model.layers.1.mlp.down_proj"
QWEN = real_config("qwen3-30b-a3b")


def load(folder):
    return load_weights(folder, read_spec(folder), torch.float32, "cpu")


@pytest.mark.parametrize("scale_dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fused", [False, True])
def test_the_weights_are_those_that_transformers_restores(scale_dtype, fused):
    folders = block_fp8_checkpoints("qwen3_moe", scale_dtype=scale_dtype, fused_experts=fused)
    fp8, restored = map(load, folders)
    for ours, theirs in zip(fp8.layers, restored.layers, strict=True):
        for matrix, expected in zip(ours.matrices, theirs.matrices, strict=True):
            assert matrix.format.name == "fp8_blocks"
            assert matrix.dequantised().equal(expected.values)
    held = sum(tensor.nbytes for tensor in all_tensors(fp8))
    assert held == weight_bytes(read_spec(folders[0]), torch.float32)


@pytest.mark.parametrize("listed", [[DOWN], [], ["re:.*1.mlp.down"], ["model.layers.0.mlp"]])
def test_the_tensors_decide_what_is_fp8_however_the_config_lists_it(tmp_path, listed):
    folder = shutil.copytree(block_fp8_checkpoints("qwen3", kept=[DOWN])[0], tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["modules_to_not_convert"] = listed
    (folder / "config.json").write_text(json.dumps(config))
    plain = [[each.scales is None for each in layer.matrices] for layer in load(folder).layers]
    assert plain == [[False] * 4, [False, False, False, True]]


def test_without_a_checkpoint_the_config_decides():
    kept = ["model.layers.0.mlp.gate", "model.layers.1.mlp", "layers.2.self_attn.o_proj"]
    scheme = BLOCK_SCHEME | {"modules_to_not_convert": [*kept, "mtp.layers.0.self_attn"]}
    layers = spec_from_config(QWEN | {"quantization_config": scheme}).layers
    assert [sorted(layer.formats) for layer in layers[:3]] == [
        ["attention_out", "down", "gate_up", "qkv"],
        ["attention_out", "qkv"],
        ["down", "gate_up", "qkv"],
    ]


def test_random_weights_round_the_unquantised_ones():
    fp8, plain = (
        dummy_weights(read_spec(folder), torch.float32, "cpu")
        for folder in block_fp8_checkpoints("qwen3_moe")
    )
    for ours, theirs in zip(fp8.layers[0].matrices, plain.layers[0].matrices, strict=True):
        assert (ours.dequantised() - theirs.values).norm() < 0.04 * theirs.values.norm()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t.pop("model.layers.0.mlp.up_proj.weight_scale_inv"), "lacks .*up_proj.weight_"),
        (lambda t: t.update({f"{DOWN}.weight_scale_inv": torch.ones(256, 1)}), "_inv .* shape"),
        (lambda t: t[f"{DOWN}.weight_scale_inv"][0].fill_(torch.nan), "_inv .* not finite"),
    ],
)
def test_a_damaged_scale_is_named(tmp_path, change, words):
    folder = shutil.copytree(block_fp8_checkpoints("qwen3")[0], tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(StartupError, match=words):
        load(folder)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("weight_block_size", None),
        ("weight_block_size", [64, 64]),
        ("activation_scheme", "static"),
        ("fmt", "e5m2"),
        ("scale_fmt", "ue8m0"),
        ("modules_to_not_convert", "lm_head"),
    ],
)
def test_other_kinds_of_fp8_are_refused_by_name(field, value):
    with pytest.raises(StartupError, match=rf"^In config\.json, quantization_config\.{field} "):
        spec_from_config(QWEN | {"quantization_config": BLOCK_SCHEME | {field: value}})


@pytest.mark.parametrize("sizes", [{"moe_intermediate_size": 192}, {"head_dim": 48}], ids=str)
def test_a_matrix_that_ends_within_a_block_is_refused(sizes):
    with pytest.raises(StartupError, match=r"weight_block_size .* a side of 192"):
        spec_from_config(QWEN | sizes | {"quantization_config": BLOCK_SCHEME})


@pytest.mark.parametrize(("vocabulary", "head"), [(1024, "fp8_blocks"), (1000, "plain")])
def test_a_draft_models_head_has_the_kind_of_scales_that_its_layers_have(vocabulary, head):
    spec = spec_from_config(QWEN | {"quantization_config": BLOCK_SCHEME, "vocab_size": vocabulary})
    geometry = Geometry(spec, 132, is_drafter=True)
    assert why_shape_unsupported(geometry) is None
    assert geometry.head_format.name == head
