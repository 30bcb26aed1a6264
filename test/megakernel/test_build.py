import os
import re
import subprocess

import pytest
import torch

from mk_runtime.megakernel.build import build_kernels
from mk_runtime.megakernel.geometry import Geometry
from mk_runtime.megakernel.schedule import BATCH_SIZES
from mk_runtime.megakernel.support import why_shape_unsupported, why_unsupported
from mk_runtime.models.config import spec_from_config
from mk_runtime.models.drafts import qwen_mtp
from mk_runtime.models.drafts.config import draft_spec_from_config
from support.kernel_rig import NORTH, OTHERS, SMALL, SMALL_HYBRID, SMALL_HYBRID_FP8
from support.paged import real_config


@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("config", "sms", "sizes", "timeline"),
    [
        (NORTH, 132, BATCH_SIZES, False),
        (NORTH, 114, [1, 32], False),
        (SMALL, 132, [8], True),
        *((config, 132, [1, 32], False) for config in OTHERS.values()),
    ],
    ids=["north", "pcie", "timeline", *OTHERS],
)
def test_the_kernel_compiles_without_spills(config, sms, sizes, timeline):
    assert_no_spills(build_kernels(Geometry(spec_from_config(config), sms), sizes, timeline))


@pytest.mark.nvcc
@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8-weights-and-kv"])
def test_drafts_compile_without_spills(fp8):
    spec = spec_from_config(OTHERS["north-fp8"] if fp8 else NORTH)
    assert_no_spills(build_kernels(Geometry(spec, 132, positions=8, fp8_kv=fp8), [8, 32]))


@pytest.mark.nvcc
def test_a_draft_model_compiles_without_spills():
    spec = draft_spec_from_config(real_config("north-mini-code-eagle"), spec_from_config(NORTH))
    assert_no_spills(build_kernels(Geometry(spec, 132, positions=4, is_drafter=True), [4, 32]))


@pytest.mark.nvcc
def test_the_mtp_build_with_the_fewest_spare_registers_does_not_spill():
    target = spec_from_config(OTHERS["qwen3.6-35b-a3b-fp8"] | {"vocab_size": 248_320})
    spec = qwen_mtp.describe(target)
    assert_no_spills(build_kernels(Geometry(spec, 132, positions=4, is_drafter=True), [32]))


@pytest.mark.nvcc
@pytest.mark.parametrize("name", ["north-fp8", "qwen3-30b-a3b", "small-sequential"])
def test_no_predicates_are_packed_into_bits(name):
    """ptxas 13.0 has mixed up two such P2R instructions, and so chosen the wrong experts."""
    tools = pytest.importorskip("triton").knobs.nvidia
    environment = os.environ | {"NVDISASM_PATH": os.path.dirname(tools.nvdisasm.path)}
    for library in build_kernels(Geometry(spec_from_config(OTHERS[name]), 132), [2, 4]):
        command = [tools.cuobjdump.path, "-sass", library.path]
        code = subprocess.check_output(command, env=environment, text=True)
        assert "REDUX.MAX" in code
        masks = re.findall(r"P2R .*, (0x[0-9a-f]+) ;", code)
        assert [mask for mask in masks if int(mask, 16).bit_count() > 1] == []


def assert_no_spills(libraries):
    for library in libraries:
        assert "decode_step" in library.report
        assert set(re.findall(r"(\d+) bytes (?:spill|stack)", library.report)) == {"0"}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"head_dim": 96}, "heads of size 96"),
        ({"num_key_value_heads": 2}, "more than 8 query heads"),
        (
            OTHERS["qwen3-30b-a3b"]
            | {
                "norm_topk_prob": False,
            },
            "not renormalised",
        ),
        (OTHERS["north-fp8"] | {"intermediate_size": 192}, "of 128 in FP8"),
        (
            SMALL_HYBRID_FP8 | {"shared_expert_intermediate_size": 256},
            "a shared expert that is wider",
        ),
        (SMALL_HYBRID | {"linear_key_head_dim": 64}, "of another size than 128"),
        (SMALL_HYBRID | {"linear_conv_kernel_dim": 3}, "a convolution over 3 tokens"),
        (SMALL_HYBRID | {"linear_num_value_heads": 6}, "no multiple of 4"),
        ({"num_experts": 512}, "more than 256 experts"),
        ({"intermediate_size": 96}, "no multiple of 64"),
        ({"vocab_size": 262_145}, "no multiple of 8"),
        ({"hidden_size": 9216}, "9216 on 132 SMs"),
    ],
)
def test_an_unsupported_shape_is_named(change, reason):
    assert reason in why_shape_unsupported(
        Geometry(spec_from_config(change if "model_type" in change else NORTH | change), 132)
    )


@pytest.mark.parametrize("config", [NORTH, *OTHERS.values()], ids=["north", *OTHERS])
def test_a_supported_model_needs_only_the_right_card(config):
    spec = spec_from_config(config)
    assert why_shape_unsupported(Geometry(spec, 132)) is None
    assert "Hopper" in why_unsupported(spec, torch.bfloat16, torch.device("cpu"))
