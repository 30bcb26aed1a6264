"""The kernel on an FP8 cache, against transformers on the same rounded keys and values."""

import pytest

from support.kernel_builds import Build
from support.kernel_rig import FIVE_LAYERS, OTHERS

pytestmark = [pytest.mark.gpu, pytest.mark.nvcc]

STEPS = 70
LENGTHS = [4090, 0, 9000, 60, 262_144, 4155, 700, 63, *range(100, 1000, 100)]


@pytest.fixture(
    scope="module",
    params=[Build(FIVE_LAYERS, 8, fp8_kv=True), Build(OTHERS["small-sequential"], 8, fp8_kv=True)],
    ids=["north", "small-sequential"],
)
def build(request):
    return request.param


@pytest.mark.parametrize("sequences", [[1], [4], [0, 3], range(17)], ids=str)
def test_steps_are_as_accurate_as_bf16(bench, sequences):
    bench.assert_accurate(sequences, STEPS)


@pytest.mark.parametrize("lengths", [[4], [8, 1], [2, 8, 3, 5], [4, 1, 2, 3] * 2], ids=str)
def test_drafts(bench, lengths):
    bench.assert_drafts_accurate(range(len(lengths)), lengths, steps=10)


@pytest.mark.parametrize("batch", [1, 16])
def test_the_same_batch_gives_the_same_bits(bench, batch):
    bench.assert_repeats(batch)


def test_stored_values_saturate(bench):
    bench.assert_stored_values_saturate()


def test_a_column_of_nans_leaves_the_others_alone(bench):
    bench.assert_nans_stay_in_their_column([0, 6, 2])
