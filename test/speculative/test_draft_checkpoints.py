"""A draft model that is damaged, or does not fit the target, is refused before any weight loads."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from mk_frontend.flags import parse_flags
from mk_frontend.options import Options
from mk_runtime.errors import StartupError
from mk_runtime.models.config import read_spec
from mk_runtime.models.drafts.config import draft_spec_from_config
from mk_runtime.models.drafts.weights import draft_weight_bytes
from mk_runtime.runner import model_runner
from mk_runtime.startup import prepare
from support.checkpoints import small_checkpoint
from support.draft_heads import small_head
from support.paged import north_spec, real_config


@pytest.fixture
def head(tmp_path):
    return shutil.copytree(small_head(small_checkpoint()), tmp_path / "head")


def load(head):
    options = {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": str(head)}
    return model_runner.ModelRunner(
        Options(str(small_checkpoint()), device="cpu", max_total_tokens=128, **options)
    )


def change_tensors(head, changes):
    tensors = load_file(head / "model.safetensors") | changes
    save_file({k: v for k, v in tensors.items() if v is not None}, head / "model.safetensors")


def test_norths_head_has_the_size_that_its_shapes_give():
    spec = draft_spec_from_config(real_config("north-mini-code-eagle"), north_spec())
    layer = 2048 * (4096 + 2 * 512 + 4096 + 3 * 768 + 1)
    assert draft_weight_bytes(spec, torch.bfloat16) == 2 * (3 * layer + 2048 * 4096 + 2048)
    assert [each.mixer.window for each in spec.layers] == [4096] * 3


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_size": 128},
        {"vocab_size": 511},
        {"num_key_value_heads": 4},
        {"head_dim": 16},
        {"sliding_window": 64},
        {"norm_type": "layer_norm"},
        {"use_qk_norm": True},
        {"architectures": ["LlamaForCausalLMEagle3"]},
        {"architectures": None},
    ],
    ids=str,
)
def test_a_config_that_does_not_fit_is_refused_by_the_launcher(head, change):
    config = json.loads((head / "config.json").read_text())
    (head / "config.json").write_text(json.dumps(config | change))
    flags = f"--model {small_checkpoint()} --device cpu --speculative-algorithm EAGLE"
    (name,) = change
    with pytest.raises(StartupError, match=f"--speculative-draft-model-path .*, {name} is"):
        prepare(parse_flags([*flags.split(), "--speculative-draft-model-path", str(head)]))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model.fc.weight": None}, "lacks the tensor model.fc.weight"),
        ({"model.fc.bias": torch.zeros(3)}, r"model.fc.bias .* has the shape \[3\]"),
        ({"d2t": torch.zeros(3)}, "d2t .* is not part of the draft model"),
        ({"model.norm.weight": torch.ones(64, dtype=torch.int32)}, "is I32"),
    ],
)
def test_wrong_tensors_are_refused_before_the_target_loads(head, changes, cause, monkeypatch):
    change_tensors(head, changes)
    monkeypatch.delattr(model_runner, "load_weights")
    with pytest.raises(StartupError, match=cause):
        load(head)


def test_a_value_that_is_not_finite_is_refused(head):
    change_tensors(head, {"model.fc.bias": torch.full([64], torch.nan)})
    with pytest.raises(StartupError, match=r"model.fc.bias .* not finite"):
        load(head)


def test_a_copy_of_the_embedding_is_skipped_and_a_missing_bias_is_zero(head):
    change_tensors(head, {"model.embed_tokens.weight": torch.ones(512, 64), "model.fc.bias": None})
    weights = load(head).draft_model.weights
    assert not weights.projection.bias.any() and weights.model.layers[0].down.bias.any()
    assert weights.model.embedding.std() > 0


def test_the_pools_fit_their_budget_with_the_draft_models_part(head):
    runner = load(head)
    pools, spec = runner.pools, read_spec(small_checkpoint())
    held = sum(each.nbytes for each in (*pools.tensors, pools.last_hidden))
    assert held == sum(
        (n + 1) * g.page_bytes for n, g in zip(runner.capacity, pools.groups, strict=True)
    )
    assert sum(map(len, pools.tensors)) == len(spec.layers) + 3
