"""The check at start-up passes a sound megakernel, and refuses one with a planted fault."""

import contextlib

import pytest
import torch

from mk_runtime.cache.pools import KvPools
from mk_runtime.errors import StartupError
from mk_runtime.forward.model import Forward
from mk_runtime.megakernel import build
from mk_runtime.megakernel.kernel import Megakernel
from mk_runtime.models.config import spec_from_config
from mk_runtime.models.dummy import dummy_weights
from mk_runtime.runner.kernel_check import TOLERANCE, check_builds, judge
from support.emulator import aligned, emulated_gpu
from support.kernel_rig import SMALL

SPEC = spec_from_config(SMALL)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def check(device, change=None, change_the_kernels=None, pages=40, context=512):
    """On the CPU, the emulator runs the kernel's source."""
    weights, own = (dummy_weights(SPEC, torch.bfloat16, device) for _ in range(2))
    for each in (weights, own) if change else ():
        change(each)
    if change_the_kernels:
        change_the_kernels(own)
    pools = KvPools.allocate(SPEC, [pages + 1] * 2, torch.bfloat16, weights.head.device)
    with emulated_gpu(sms=9) if device == "cpu" else contextlib.nullcontext():
        own, columns = (aligned(own), 2) if device == "cpu" else (own, 32)
        kernel = Megakernel(SPEC, own, pools, context, columns, max_positions=8)
        differences = check_builds(kernel, Forward(SPEC, weights, pools), context)
    assert not any(pool.any() for pool in pools.tensors)
    return differences


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("pages", "context"), [(40, 512), (1, 2)])
def test_a_sound_kernel_passes_by_a_wide_margin(device, pages, context):
    differences = check(device, pages=pages, context=context)
    assert 0 < max(each.logits for each in differences) < TOLERANCE / 3


@pytest.mark.parametrize("device", DEVICES)
def test_near_ties_in_routing_do_not_trip_it(device):
    def pair_up_the_experts(weights):
        for layer in weights.layers[1:]:
            layer.router[1::2] = layer.router[::2] * (1 + torch.randn_like(layer.router[::2]) / 200)

    assert max(each.logits for each in check(device, pair_up_the_experts)) < TOLERANCE / 3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "fault",
    [
        lambda weights: weights.layers[3].down.values[::2].zero_(),
        lambda weights: weights.layers[2].router.neg_(),
        lambda weights: weights.layers[4].qkv.values[-128:].neg_(),
        lambda weights: weights.final_norm[5].fill_(torch.nan),
    ],
    ids=["lost experts", "wrong routing", "wrong values", "NaN"],
)
def test_a_planted_fault_is_refused(device, fault):
    with pytest.raises(StartupError, match="disagrees with the forward pass"):
        check(device, change_the_kernels=fault)


@pytest.mark.parametrize(
    ("attempts", "passes"),
    [
        ([[0.2, 0.05], [0.05, 0.2]], True),
        ([[0.9, 0.05], [0.05, 0.05]], True),
        ([[0.2, 0.05], [0.2, 0.05], [0.2, 0.05]], False),
        ([[0.9, 0.05], [0.05, 0.9], [0.9, 0.05]], False),
        ([[torch.nan, 0.05], [0.05, torch.nan]], False),
    ],
    ids=["unlucky tokens", "one bad attempt", "a wrong column", "a moving fault", "a moving NaN"],
)
@pytest.mark.parametrize("field", ["logits", "kv"])
def test_each_column_counts_with_its_best_attempt(attempts, passes, field):
    errors = torch.zeros(len(attempts), 3, 2)
    errors[:, int(field == "kv")] = torch.tensor(attempts)
    assert judge(errors).is_small == passes


@pytest.mark.gpu
def test_one_miscompiled_build_is_named(monkeypatch):
    def header(geometry, columns, timeline, sound=build.header):
        text = sound(geometry, columns, timeline)
        return (
            text.replace("kAdjacentPairs = true", "kAdjacentPairs = false")
            if columns == 8
            else text
        )

    monkeypatch.setattr(build, "header", header)
    with pytest.raises(StartupError, match="build for 8 columns"):
        check("cuda")
