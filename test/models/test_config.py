import json
import random
import subprocess
import sys

import pytest
import torch

from mk_runtime.errors import StartupError
from mk_runtime.models.config import eos_token_ids, read_spec, spec_from_config
from mk_runtime.models.loader.memory import weight_bytes
from mk_runtime.models.spec import DenseMlp, ExpertMlp
from support.checkpoints import SMALL_CONFIGS, small_checkpoint
from support.paged import NORTH, real_config

LLAMA = SMALL_CONFIGS["llama"] | {"model_type": "llama"}
QWEN = real_config("qwen3-30b-a3b")
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768, "beta_fast": 32}


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("qwen3-30b-a3b", 30_532_122_624),
        ("qwen3-8b", 8_190_735_360),
        ("llama-3.2-1b", 1_235_814_400),
    ],
)
def test_real_models_have_their_published_parameter_counts(name, parameters):
    assert weight_bytes(spec_from_config(real_config(name)), torch.bfloat16) == 2 * parameters


def test_yarn_raises_the_context_as_qwen_documents_it():
    assert spec_from_config(QWEN).max_positions == 40_960
    assert spec_from_config(QWEN | {"rope_scaling": YARN}).max_positions == 131_072


def spec_of(folder, config, **overrides):
    (folder / "config.json").write_text(json.dumps(config))
    return read_spec(folder, overrides=overrides)


QWEN_YARN = QWEN | {"rope_scaling": YARN}
QWEN_5 = QWEN | {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}


@pytest.mark.parametrize(
    ("stored", "overrides", "meant"),
    [
        (QWEN, {"num_hidden_layers": 2}, QWEN | {"num_hidden_layers": 2}),
        (QWEN, {"rope_scaling": YARN}, QWEN_YARN),
        (QWEN_5, {"rope_scaling": YARN}, QWEN_YARN),
        (QWEN_5, {"rope_parameters": YARN}, QWEN_YARN),
        (QWEN_5 | {"rope_scaling": YARN}, {}, QWEN_YARN),
        (QWEN_5, {"rope_theta": 500}, QWEN | {"rope_theta": 500}),
        (QWEN_YARN, {"rope_scaling": None}, QWEN),
        (QWEN_YARN, {"rope_scaling": {"factor": 2}}, QWEN | {"rope_scaling": YARN | {"factor": 2}}),
        (QWEN | {"rope_scaling": YARN | {"x": 1}}, {"rope_scaling": {"x": None}}, QWEN_YARN),
        (LLAMA, {"rope_scaling": YARN}, LLAMA | {"rope_scaling": YARN}),
    ],
)
def test_overrides_mean_the_same_as_an_edited_config(tmp_path, stored, overrides, meant):
    assert spec_of(tmp_path, stored, **overrides) == spec_from_config(meant)


def test_a_bad_override_names_its_flag(tmp_path):
    with pytest.raises(StartupError, match=r"--json-model-override-args: .* hidden_size is 0"):
        spec_of(tmp_path, QWEN, hidden_size=0)


@pytest.mark.parametrize("name", ["hf_quant_config.json", "quantize_config.json"])
def test_quantisation_that_only_another_file_names_is_refused(tmp_path, name):
    (tmp_path / name).write_text('{"quantization": {"quant_algo": "FP8"}}')
    with pytest.raises(StartupError, match=name):
        spec_of(tmp_path, LLAMA)


def test_north():
    spec = spec_from_config(NORTH)
    layers = list(enumerate(spec.layers))
    assert [index for index, layer in layers if not layer.mixer.window] == list(range(0, 49, 4))
    assert [index for index, layer in layers if not layer.mixer.rope] == list(range(4, 49, 4))
    experts = ExpertMlp(768, 128, 8, "sigmoid", renormalise=False)
    assert [layer.mlp for layer in spec.layers] == [DenseMlp(3072)] + [experts] * 48
    assert (spec.window, spec.norm_eps, spec.tied_head, spec.logit_scale) == (4096, 1e-6, True, 1)


@pytest.mark.parametrize("family", SMALL_CONFIGS)
def test_old_spellings_mean_what_transformers_5_rewrites_them_to(family):
    old = SMALL_CONFIGS[family] | {"model_type": family}
    assert spec_from_config(old) == read_spec(small_checkpoint(family))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(NORTH, indent=2), encoding, newline="\r\n")
    assert read_spec(tmp_path) == spec_from_config(NORTH)


@pytest.mark.parametrize(
    "content", [None, b"", b"{", b"[]", b"\xff\x00\xfe", b"[" * 100_000], ids=range(6)
)
def test_an_unreadable_config_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(StartupError, match=r"config\.json"):
        read_spec(tmp_path)


@pytest.mark.parametrize(
    ("base", "field", "value"),
    [
        (NORTH, "model_type", "gpt2"),
        (NORTH, "model_type", None),
        (NORTH, "architectures", ["Cohere2MoeForSequenceClassification"]),
        (NORTH, "hidden_act", "gelu"),
        (NORTH, "num_shared_experts", 1),
        (NORTH, "use_qk_norm", True),
        (NORTH, "use_parallel_block", False),
        (NORTH, "use_gated_activation", False),
        (NORTH, "rms_norm_eps", None),
        (NORTH, "sliding_window", None),
        (NORTH, "expert_selection_fn", "tanh"),
        (NORTH, "layer_types", ["full_attention"]),
        (NORTH, "mlp_layer_types", ["shared"] * 49),
        (NORTH, "num_experts_per_tok", 129),
        (NORTH, "num_key_value_heads", 5),
        (NORTH, "num_hidden_layers", 10**9),
        (NORTH, "hidden_size", "2048"),
        (NORTH, "head_dim", 127),
        (NORTH, "rope_parameters", {"sliding_attention": {"rope_theta": 10}}),
        (NORTH, "rope_parameters", {"rope_type": "dynamic", "factor": 4}),
        (NORTH, "rope_theta", float("nan")),
        (LLAMA, "rope_scaling", {"type": "linear", "factor": 2}),
        (LLAMA, "rope_scaling", {"rope_type": "llama3"}),
        (LLAMA, "partial_rotary_factor", 0.5),
        (LLAMA, "rope_interleaved", True),
        (LLAMA, "sliding_window", 4096),
        (LLAMA, "rope_theta", 1),
        (QWEN, "use_sliding_window", True),
        (QWEN, "layer_types", ["sliding_attention"] * 48),
        (QWEN, "mlp_only_layers", ["0"]),
        (QWEN, "shared_expert_intermediate_size", 512),
        (QWEN, "rope_scaling", {"rope_type": "yarn", "factor": 4, "mscale": 2}),
        (QWEN, "rope_scaling", YARN | {"attn_factor": 0.878}),
        (QWEN, "rope_scaling", YARN | {"low_freq_factor": 1}),
        (QWEN, "rope_scaling", YARN | {"rope_type": "default"}),
        (QWEN, "rope_scaling", {"factor": 4}),
        (QWEN, "rope_parameters", {"rope_type": "default", "mrope_section": [8, 8]}),
        (LLAMA, "rotary_pct", 0.25),
        (LLAMA, "no_rope_layers", [1, 0]),
    ],
)
def test_what_we_do_not_implement_is_refused_by_name(base, field, value):
    with pytest.raises(StartupError, match=rf"^In config\.json, {field}\b.*\.$"):
        spec_from_config(base | {field: value})


def test_no_damage_to_a_config_escapes_as_another_error():
    rng = random.Random(0)
    junk = [
        None,
        True,
        0,
        -1,
        1,
        3,
        10**400,
        0.5,
        1e-320,
        float("inf"),
        "",
        "a\nb",
        [],
        [[]],
        {"": 1},
    ]
    refused = 0
    for _ in range(3000):
        config = json.loads(json.dumps(rng.choice([NORTH, LLAMA, QWEN | {"rope_scaling": YARN}])))
        section = rng.choice([config, config, config["rope_scaling"] or config])
        section |= {name: rng.choice(junk) for name in rng.sample(list(section), 2)}
        try:
            spec_from_config(config)
        except StartupError as error:
            assert "\n" not in str(error)
            refused += 1
    assert 1000 < refused < 3000


def test_eos_ids_come_from_both_files(tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": 0}')
    assert eos_token_ids(tmp_path) == {0}
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    assert eos_token_ids(tmp_path) == {0, 7, 8}
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": "</s>"}')
    with pytest.raises(StartupError, match=r"generation_config\.json, eos_token_id"):
        eos_token_ids(tmp_path)


def test_the_early_checks_import_nothing_slow():
    script = f"""
import sys
from mk_runtime.models import config
from mk_runtime.models import hub
from mk_runtime.models.loader import shards
folder = hub.model_folder({str(small_checkpoint())!r}, weights=True)
config.read_spec(folder), shards.stored_tensors(folder)
assert not {{"torch", "transformers", "sglang"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
