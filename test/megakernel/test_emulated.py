"""The kernel's own source on the CPU, against transformers. test/emulator plays the GPU."""

import pytest

from support.emulator import emulated_gpu
from support.kernel_bench import Bench
from support.kernel_rig import OTHERS, SMALL, SMALL_SEQUENTIAL

# Drafts cross the edge of a page (64), and that of the window (150) does too.
LENGTHS = [700, 0, 60, 209, 5000, 149, 63, 1, 17]
SMALL_DENSE = OTHERS["smollm2"] | {"vocab_size": 1000, "num_hidden_layers": 2}

# Narrow experts share slots, wide ones take several, and a dense layer follows those with experts.
NARROW_FP8 = SMALL_SEQUENTIAL | {"mlp_only_layers": [2]}
WIDE_FP8 = NARROW_FP8 | {"moe_intermediate_size": 1152, "num_experts": 8}


def emulated_bench(config, sms, sizes, **options):
    with emulated_gpu(sms, sizes):
        yield Bench(config, LENGTHS, 16, "cpu", max_columns=max(sizes), **options)


@pytest.fixture(scope="module", params=[SMALL, SMALL_DENSE], ids=["experts", "dense"])
def plain(request):
    yield from emulated_bench(request.param, sms=13, sizes=[1])


@pytest.fixture(scope="module", params=[SMALL, SMALL_SEQUENTIAL], ids=["heads-128", "heads-64"])
def fp8_kv(request):
    yield from emulated_bench(request.param, sms=9, sizes=[8], max_positions=8, fp8_kv=True)


@pytest.fixture(scope="module", params=[SMALL, SMALL_SEQUENTIAL], ids=["parallel", "sequential"])
def drafting(request):
    yield from emulated_bench(request.param, sms=9, sizes=[2, 4, 8, 16], max_positions=8)


@pytest.mark.parametrize("config", [NARROW_FP8, WIDE_FP8], ids=["narrow", "wide"])
def test_fp8_experts_on_owners_of_eight_tiles(config):
    for bench in emulated_bench(config, sms=6, sizes=[4]):
        bench.assert_accurate([1], steps=1)
        bench.assert_accurate([2, None, 6, 8], steps=1)


@pytest.mark.parametrize("sequence", [1, 4, 6])
def test_one_row(plain, sequence):
    plain.assert_accurate([sequence], steps=2)


@pytest.mark.parametrize("sequences", [[5, None, 0], range(9)], ids=str)
def test_batches(drafting, sequences):
    drafting.assert_accurate(sequences, steps=2)


def test_steps_repeat_in_any_order_of_the_warps_and_take_the_top_experts(drafting):
    drafting.assert_repeats(2)
    drafting.assert_top_experts(2, layer=1, steps=1)


@pytest.mark.parametrize(
    ("sequences", "lengths"),
    [([2], [8]), ([1], [3]), ([6], [2]), ([3, 4], [8, 5]), ([6, 0, 5, 1], [4, 1, 3, 4])],
    ids=str,
)
def test_drafts(drafting, sequences, lengths):
    drafting.assert_drafts_accurate(sequences, lengths, steps=2)


def test_fp8_kv(fp8_kv):
    fp8_kv.assert_accurate([0, 1, 3], steps=2)
    fp8_kv.assert_drafts_accurate([2, 3], [4, 3], steps=2)
    fp8_kv.assert_drafts_accurate([2], [8], steps=1)


def test_fp8_kv_saturates_and_keeps_nans(fp8_kv):
    fp8_kv.assert_stored_values_saturate()
    fp8_kv.assert_nans_stay_in_their_column([1, 6, 2])
