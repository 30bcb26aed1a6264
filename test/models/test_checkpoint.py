import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from mk_runtime.errors import StartupError
from mk_runtime.models import checkpoint
from mk_runtime.models.config import read_spec, spec_from_config
from mk_runtime.models.loader import memory
from mk_runtime.models.loader.shards import INDEX
from mk_runtime.models.loader.tensor_names import EMBEDDING, HEAD, named_places
from support.checkpoints import SMALL_CONFIGS, small_checkpoint
from support.paged import all_tensors

EXPERT = "model.layers.2.mlp.experts.5.up_proj.weight"
BIAS = "model.layers.2.mlp.experts.5.up_proj.bias"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(small_checkpoint(), tmp_path / "a model")


def shards(folder):
    return sorted(folder.glob("*.safetensors"))


def load(folder, dtype=torch.float32, device="cpu"):
    return checkpoint.load_weights(folder, read_spec(folder), dtype, device)


def rewrite(folder, changes):
    """Save as one file, with some tensors replaced or, where None, left out."""
    tensors = {name: each for path in shards(folder) for name, each in load_file(path).items()}
    kept = {name: each for name, each in (tensors | changes).items() if each is not None}
    save_file(kept, folder / "model.safetensors")


def assert_refused(folder, *words, dtype=torch.float32):
    pattern = "^.*" + ".*".join(map(re.escape, words)) + r".*\.$"
    with pytest.raises(StartupError, match=pattern):
        load(folder, dtype)


def assert_same(one, other):
    for mine, theirs in zip(all_tensors(one), all_tensors(other), strict=True):
        assert mine.equal(theirs)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_tensors_arrive_whole_through_a_small_buffer(folder, monkeypatch, device, stored):
    monkeypatch.setattr(checkpoint, "_BUFFER_BYTES", 3000)
    files = [load_file(path) for path in shards(folder)]
    tensors = {name: each.to(stored) for file in files for name, each in file.items()}
    rewrite(folder, tensors)
    places = named_places(read_spec(folder), load(folder, torch.bfloat16, device), tensors)
    assert places.keys() == tensors.keys()
    assert all(places[name].values.cpu().equal(each.bfloat16()) for name, each in tensors.items())


def test_fused_experts_load_like_separate_ones(folder):
    fused = small_checkpoint(fused_experts=True)
    assert EXPERT in (folder / INDEX).read_text()
    assert "experts.gate_up_proj" in (fused / INDEX).read_text()
    assert_same(load(fused), load(folder))


@pytest.mark.parametrize("embedding", ["kept", "left out"])
def test_what_exporters_add_is_accepted(folder, embedding):
    expected = load(folder)
    extras = {
        BIAS: torch.zeros(32),
        "lm_head.bias": torch.zeros(512),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16),
        HEAD: expected.embedding.clone(),
    }
    rewrite(folder, extras if embedding == "kept" else extras | {EMBEDDING: None})
    assert_same(load(folder), expected)


@pytest.mark.parametrize(
    ("name", "tensor", "problem"),
    [
        (EXPERT, torch.zeros(64, 32), "[64, 32], but config.json implies [32, 64]"),
        (EXPERT, torch.zeros(32, 64, dtype=torch.float8_e4m3fn), "F8_E4M3"),
        (EXPERT, torch.eye(32, 64).log(), "not finite"),
        (EXPERT, torch.eye(32, 64).neg().sqrt(), "not finite"),
        (BIAS, torch.eye(32)[31], "not all zero"),
        (HEAD, torch.zeros(512, 64), "tie_word_embeddings"),
        ("model.layers.0.self_attn.q_norm.weight", torch.ones(32), "not part of the model"),
        ("model.layers.5.input_layernorm.bias", torch.zeros(64), "not part of the model"),
    ],
)
def test_a_wrong_tensor_is_named(folder, name, tensor, problem):
    rewrite(folder, {name: tensor})
    assert_refused(folder, name, "model.safetensors", problem)


def test_a_missing_tensor_is_named(folder):
    rewrite(folder, {EXPERT: None})
    assert_refused(folder, "lacks", EXPERT)


def test_a_weight_that_overflows_the_dtype_is_named(folder):
    rewrite(folder, {EXPERT: torch.full((32, 64), 1e6)})
    assert_refused(folder, EXPERT, "not finite in float16", dtype=torch.float16)


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda data: None, "missing"),
        (lambda data: b"", "damaged"),
        (lambda data: data[:-1], "damaged"),
        (lambda data: data[:100], "damaged"),
        (lambda data: b"\xff" * 8 + data[8:], "damaged"),
        (lambda data: data[:20] + b"\0" + data[21:], "damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_bad_shard_is_named(folder, damage, problem):
    shard = shards(folder)[1]
    content = damage(shard.read_bytes())
    shard.unlink()
    if content is not None:
        shard.write_bytes(content)
    assert_refused(folder, shard.name, problem)


def test_a_tensor_in_two_shards_is_named(folder):
    first, second, *_ = shards(folder)
    shutil.copy(first, second)
    assert_refused(folder, second.name, "also in", first.name)


@pytest.mark.parametrize("weight_map", [None, {}, {"a": 1}, {"a": "../other.safetensors"}])
def test_a_bad_index_is_named(folder, weight_map):
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    assert_refused(folder, INDEX)


def test_pickled_weights_are_not_read(folder):
    (folder / INDEX).rename(folder / "pytorch_model.bin.index.json")
    assert_refused(folder, "safetensors only")


@pytest.mark.parametrize("size", [2**22, 2**31 - 1])
def test_too_little_memory(size):
    sizes = {"model_type": "llama", "hidden_size": size, "vocab_size": size}
    spec = spec_from_config(SMALL_CONFIGS["llama"] | sizes)
    with pytest.raises(StartupError, match=r"Too little memory: the weights take .* GiB free\.$"):
        memory.allocate_weights(spec, torch.float32, torch.device("cpu"))


def test_a_container_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 300\nfile 600\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert memory.free_bytes(torch.device("cpu")) == 700
    (tmp_path / "memory.max").write_text("max\n")
    assert memory.free_bytes(torch.device("cpu")) > 1000


def test_loading_makes_no_second_copy(folder):
    rows = 1 << 20
    rewrite(folder, {EMBEDDING: torch.ones(rows, 64)})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": rows}))
    script = """
import re, sys, torch
from mk_runtime.models import checkpoint, config
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
before = peak()
checkpoint.load_weights(sys.argv[1], config.read_spec(sys.argv[1]), torch.float32, "cpu")
print(peak() - before)
"""
    growth = int(subprocess.check_output([sys.executable, "-c", script, folder]))
    assert 0.9 < growth / (rows * 64 * 4) < 1.3
