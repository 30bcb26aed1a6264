"""The reference interpreter, in random legal orders, against transformers and the forward pass."""

from dataclasses import replace

import pytest
import torch

from mk_runtime.forward.model import Chunk, Forward
from mk_runtime.megakernel.journals import Journals
from mk_runtime.megakernel.schedule import build_schedule
from mk_runtime.megakernel.state import StepState
from mk_runtime.megakernel.tools.synthetic import load_batch
from mk_runtime.megakernel.verify.order import legal_order
from mk_runtime.megakernel.verify.reference import ReferenceInterpreter
from support.kernel_rig import (
    SMALL,
    SMALL_HYBRID,
    SMALL_HYBRID_FP8,
    SMALL_SEQUENTIAL,
    Rig,
    relative_errors,
)

LENGTHS = [0, 63, 149, 700]
STEPS = 2


@pytest.fixture(scope="module", params=[SMALL, SMALL_SEQUENTIAL], ids=["parallel", "sequential"])
def rig(request):
    return Rig(request.param, LENGTHS, STEPS, torch.float32, "cpu")


def interpret(rig, sms, sequences, seed):
    """Logits `[column, step, vocabulary]`. A sequence of None is an idle column."""
    geometry = replace(rig.geometry, sms=sms)
    schedule = build_schedule(geometry, len(sequences))
    state = StepState.allocate(geometry, rig.max_context, torch.float32, rig.device)
    rig.forget_new_tokens()
    journals = rig.pools.states and Journals(rig.pools.states, len(sequences), 1, torch.float32)
    load_batch(state, [None if i is None else rig.contexts[i] for i in sequences], journals)
    logits = []
    for step in range(STEPS):
        state.tokens[: len(sequences)] = rig.tokens[[index or 0 for index in sequences], step]
        order = (task for _, _, task in legal_order(schedule, seed + step))
        ReferenceInterpreter(geometry, rig.weights, rig.pools, state, journals=journals).run(order)
        logits.append(state.logits.clone())
        state.positions.add_(state.positions >= 0)
    return torch.stack(logits, 1)


@pytest.mark.parametrize(
    ("sms", "sequences"), [(8, [3]), (13, [0, 1, 2, 3]), (50, [2, None, 3, None, 0])]
)
def test_any_legal_order_matches_transformers(rig, sms, sequences):
    logits = interpret(rig, sms, sequences, seed=sms)
    for column, index in enumerate(sequences):
        if index is not None:
            expected, _ = rig.transformers(index, torch.float32)
            assert relative_errors(logits[column], expected).max() < 1e-4


def test_an_fp8_cache_matches_transformers_on_the_same_rounded_kv():
    rig = Rig(SMALL, LENGTHS, STEPS, torch.float32, "cpu", fp8_kv=True)
    logits = interpret(rig, 9, range(len(LENGTHS)), seed=2)
    for index in range(len(LENGTHS)):
        expected, _ = rig.transformers(index, torch.float32, stored=STEPS)
        assert relative_errors(logits[index], expected).max() < 1e-4


@pytest.mark.parametrize(
    "config", [SMALL_HYBRID, SMALL_HYBRID_FP8], ids=["dense", "experts-in-fp8"]
)
def test_the_hybrids_match_transformers(config):
    rig = Rig(config, LENGTHS[:2], STEPS, torch.float32, "cpu")
    for index, logits in enumerate(interpret(rig, 15, range(2), seed=3)[:2]):
        assert relative_errors(logits, rig.transformers(index, torch.float32)[0]).max() < 1e-4


def test_matches_the_forward_pass(rig):
    logits = interpret(rig, 9, range(len(LENGTHS)), seed=1)[: len(LENGTHS), -1]
    for pool in rig.pools.tensors:
        pool.nan_to_num_()
    chunks = [
        Chunk(tokens.tolist(), context.length, context.pages, only_last=True)
        for tokens, context in zip(rig.tokens, rig.contexts, strict=True)
    ]
    expected = Forward(rig.spec, rig.weights, rig.pools).all_logits(chunks)
    assert relative_errors(logits, expected).max() < 1e-4
