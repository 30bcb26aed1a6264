import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from mk_runtime.errors import StartupError
from mk_runtime.models import checkpoint
from mk_runtime.models.bandwidth import BANDWIDTH, step_bytes, uniform_distinct_experts
from mk_runtime.models.config import read_spec, spec_from_config
from mk_runtime.models.loader.memory import weight_bytes
from mk_runtime.models.quantization.fp8_rows import FP8
from support.checkpoints import fp8_checkpoints, small_checkpoint
from support.paged import NORTH, all_tensors, fp8_scheme

EXPERT = "model.layers.2.mlp.experts.5.up_proj.weight"


def load(folder, fp8=False, device="cpu"):
    return checkpoint.load_weights(folder, read_spec(folder, fp8), torch.float32, device)


def changed(tmp_path, change):
    folder = shutil.copytree(fp8_checkpoints()[0], tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_the_ignore_list_decides_each_matrix():
    layers = load(fp8_checkpoints("qwen3")[0]).layers
    formats = [[matrix.values.dtype == FP8 for matrix in layer.matrices] for layer in layers]
    assert formats == [[True] * 4, [True, True, True, False]]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_quantising_on_load_gives_what_the_library_stores(monkeypatch, device):
    monkeypatch.setattr(checkpoint, "_BUFFER_BYTES", 3000)
    ours, theirs = load(small_checkpoint(), True, device), load(fp8_checkpoints()[0], True, device)
    assert ours.layers[1].down.values.dtype == FP8
    for mine, stored in zip(all_tensors(ours), all_tensors(theirs), strict=True):
        torch.testing.assert_close(mine.float(), stored.float(), rtol=1e-6, atol=0)
    held = sum(tensor.nbytes for tensor in all_tensors(ours)[:-1])  # The head is tied.
    assert held == weight_bytes(read_spec(small_checkpoint(), True), torch.float32)


def test_north_in_fp8_has_its_published_limits():
    spec = spec_from_config(NORTH | {"quantization_config": fp8_scheme()})
    assert spec.layers == spec_from_config(NORTH, fp8=True).layers
    for batch, context, limit in [(1, 8192, 632), (8, 8192, 1424), (1, 131_072, 391)]:
        read = step_bytes(spec, [context] * batch, uniform_distinct_experts(spec, batch))
        assert batch * BANDWIDTH / read == pytest.approx(limit, rel=0.003)


def test_a_row_with_a_scale_of_zero_stays_zero_and_can_be_divided_by(tmp_path):
    folder = changed(tmp_path, lambda tensors: tensors[EXPERT + "_scale"][3].zero_())
    _, up = load(folder).layers[2].gate_up[5].halves()
    assert up.scales.reciprocal().isfinite().all()
    assert up.dequantised().any(1).tolist() == [row != 3 for row in range(32)]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t.pop(EXPERT + "_scale"), f"lacks the tensor {EXPERT}_scale"),
        (lambda t: t.update({EXPERT: t[EXPERT].float()}), f"{EXPERT} .* must be F8_E4M3"),
        (lambda t: t[EXPERT].view(torch.uint8)[1, 2].fill_(255), f"{EXPERT} .* not finite"),
        (lambda t: t[EXPERT + "_scale"][0].fill_(torch.inf), f"{EXPERT}_scale .* not finite"),
        (lambda t: t.update({EXPERT + "_scale": torch.ones(1)}), f"{EXPERT}_scale .* shape"),
    ],
)
def test_a_damaged_fp8_tensor_is_named(tmp_path, change, words):
    with pytest.raises(StartupError, match=words):
        load(changed(tmp_path, change))


def test_fp8_tensors_without_their_config_are_refused(tmp_path):
    folder = shutil.copytree(fp8_checkpoints()[0], tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": None}))
    for fp8 in (False, True):
        with pytest.raises(StartupError, match=r"The tensor \S+_proj\.weight"):
            load(folder, fp8)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("quant_method", "awq"),
        ("format", "pack-quantized"),
        ("quantization_status", "frozen"),
        ("kv_cache_scheme.type", "int"),
        ("kv_cache_scheme.strategy", "attn_head"),
        ("kv_cache_scheme.dynamic", True),
        ("transform_config", {"config_groups": {}}),
        ("config_groups", {}),
        ("ignore", ["re:("]),
        ("ignore", ["re:.*k_proj"]),
        ("ignore", ["model.layers.1.mlp.experts.0.down_proj"]),
        ("config_groups.group_0.targets", "Linear"),
        ("config_groups.group_0.weights.type", "int"),
        ("config_groups.group_0.weights.num_bits", 4),
        ("config_groups.group_0.weights.strategy", "block"),
        ("config_groups.group_0.input_activations.dynamic", False),
        ("config_groups.group_0.output_activations", {"num_bits": 8}),
    ],
)
def test_any_other_format_is_refused_by_name(path, value):
    scheme = section = copy.deepcopy(fp8_scheme())
    if path.startswith("kv_cache_scheme"):
        scheme["kv_cache_scheme"] = {"type": "float"}
    *parents, field = path.split(".")
    for parent in parents:
        section = section[parent]
    section[field] = value
    with pytest.raises(StartupError, match=rf"^In config\.json, quantization_config\.{path} "):
        spec_from_config(NORTH | {"quantization_config": scheme})
