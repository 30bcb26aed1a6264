"""The hybrids on the kernel: on a GPU, and emulated. test_families.py has their other tests."""

import contextlib

import pytest
import torch

from mk_runtime.cache.states import SequenceState
from mk_runtime.errors import StartupError
from mk_runtime.forward.model import Chunk, Forward
from mk_runtime.megakernel.tools.synthetic import load_batch, place_drafts
from mk_runtime.megakernel.verify.difference import first_difference
from mk_runtime.runner import kernel_check
from support.emulator import emulated_gpu
from support.kernel_bench import Bench
from support.kernel_rig import OTHERS, SMALL_HYBRID, SMALL_HYBRID_FP8, relative_errors

pytestmark = pytest.mark.slow

LENGTHS = [0, 60, 209, 30]
DEVICES = ["cpu", pytest.param("cuda:0", marks=[pytest.mark.gpu, pytest.mark.nvcc])]


def small_bench(config, device, sms, columns, **options):
    with emulated_gpu(sms, [columns]) if device == "cpu" else contextlib.nullcontext():
        yield Bench(config, LENGTHS, 12, device, max_columns=columns, **options)


@pytest.fixture(scope="module", params=DEVICES)
def dense(request):
    yield from small_bench(SMALL_HYBRID, request.param, 5, 8, max_positions=8)


@pytest.fixture(scope="module", params=DEVICES)
def in_fp8(request):
    yield from small_bench(SMALL_HYBRID_FP8, request.param, 17, 8, max_positions=4, fp8_kv=True)


def test_steps_with_an_idle_row(dense):
    dense.assert_accurate([0, None, 2], steps=2)
    assert first_difference(dense.kernel, 3) is None


@pytest.mark.parametrize(("sequences", "lengths"), [([1], [8]), ([3, 2], [4, 3])], ids=str)
def test_a_rejected_draft_token_leaves_no_trace(dense, sequences, lengths):
    dense.assert_drafts_accurate(sequences, lengths, steps=2 if len(sequences) > 1 else 1)


def test_block_scales_a_shared_expert_and_fp8_kv(in_fp8):
    in_fp8.assert_drafts_accurate([0, 1], [2, 4], steps=2)


def step(bench, sequence, done, count):
    kernel = bench.kernel
    kernel.positions.fill_(-1)[0] = LENGTHS[sequence] + done
    place_drafts(kernel.state, [count])
    kernel.tokens[:count] = bench.rig.tokens[sequence, done : done + count]
    kernel.launch(1, count)
    kernel.synchronize()
    return kernel.logits[:count].clone()


def test_the_host_gets_back_the_state_and_the_snapshot_at_a_page_edge(dense):
    """The second step commits across position 64, is repeated after a park, and is kept in part."""
    rig, journals, context = dense.rig, dense.kernel.journals, dense.rig.contexts[1]
    pool, slots = rig.pools.states, [context.slot, rig.contexts[0].slot]
    rig.forget_new_tokens()
    load_batch(dense.kernel.state, [context])
    state = SequenceState(slots[0], 60, edge_slot=slots[1])
    journals.seat([state], [60])
    step(dense, 1, done=0, count=7)
    first = step(dense, 1, done=6, count=3)
    journals.seat([state], [66])
    assert step(dense, 1, done=6, count=3).equal(first)
    pool.commit(state, 68)
    assert (state.position, state.edge) == (68, 64)
    found = [each[:, slots].flatten(2) for each in (pool.matrices, pool.tails)]

    rig.forget_new_tokens()
    for tensor in rig.pools.tensors:
        tensor.nan_to_num_()
    state = SequenceState(slots[0], 60, saves={64: slots[1]})
    chunk = Chunk(rig.tokens[1, :8].tolist(), 60, context.pages, state=state)
    Forward(rig.spec, rig.weights, rig.pools, plain=True).hidden([chunk])
    for ours, theirs in zip(found, (pool.matrices, pool.tails), strict=True):
        assert relative_errors(ours, theirs[:, slots].flatten(2)).max() < 0.02


@pytest.mark.parametrize("done", [-1, 1])
def test_a_position_that_the_state_cannot_reach_gives_nan(dense, done):
    dense.rig.forget_new_tokens()
    dense.rig.pools.tensors[0].nan_to_num_()
    load_batch(dense.kernel.state, [dense.rig.contexts[3]], dense.kernel.journals)
    before = dense.rig.pools.states.tensor.clone()
    dense.kernel.positions[0] += done
    dense.kernel.launch(1)
    dense.kernel.synchronize()
    assert dense.kernel.logits[0].isnan().all()
    assert torch.equal(dense.rig.pools.states.tensor, before)


def test_the_check_at_start_up_sees_a_wrong_commit(dense, monkeypatch):
    """Each step's journal loses its deltas, which leaves that step's logits as they were."""
    rig, kernel = dense.rig, dense.kernel
    rig.pools.tensors[0].nan_to_num_()
    synchronize = kernel.synchronize
    monkeypatch.setattr(
        kernel, "synchronize", lambda: (synchronize(), kernel.journals.deltas.zero_())
    )
    monkeypatch.setattr(kernel_check, "ATTEMPTS", 1)
    with pytest.raises(StartupError, match=r"logits by \d%, KV by \d\d+%"):
        kernel_check.check_builds(kernel, Forward(rig.spec, rig.weights, rig.pools, plain=True), 64)


@pytest.mark.gpu
@pytest.mark.nvcc
@pytest.mark.parametrize("model", ["qwen3.8-27b-fp8", "qwen3.6-35b-a3b-fp8"])
def test_a_state_does_not_drift_at_real_widths(model, steps=20_000):
    bench = Bench(OTHERS[model], [30], steps, max_columns=1)
    errors = relative_errors(torch.cat([*bench.decode([0], steps)]), bench.logits[0])
    first, last = errors[:1000].mean(), errors[-1000:].mean()
    print(f"relative error {first:.5f} at first, and {last:.5f} at last")
    assert last <= 1.5 * bench.bf16_errors[0, -1000:].mean()
    assert last <= 1.5 * first
