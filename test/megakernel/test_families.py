"""The kernel on the other families' real widths and in FP8, to the same standard as North."""

import pytest

from mk_runtime.sizes import MAX_COLUMNS
from support.kernel_builds import Build
from support.kernel_rig import OTHERS

pytestmark = [pytest.mark.gpu, pytest.mark.nvcc]

STEPS = 70
LENGTHS = [4000, 0, 9000, 63, 1, 4095, 700, 4200]
LENGTHS += [37 * n * n % 1001 for n in range(len(LENGTHS), MAX_COLUMNS)]


@pytest.fixture(
    scope="module", params=[Build(config) for config in OTHERS.values()], ids=list(OTHERS)
)
def build(request):
    return request.param


@pytest.mark.parametrize("batch", [1, 2, 3, 8, 11, MAX_COLUMNS])
def test_each_build_is_as_accurate_as_bf16_across_a_page(bench, batch):
    bench.assert_accurate(range(batch), STEPS)


@pytest.mark.parametrize("batch", range(1, MAX_COLUMNS + 1))
def test_every_batch_size_is_as_accurate_as_bf16(bench, batch):
    bench.assert_accurate([(batch + column) % len(LENGTHS) for column in range(batch)], steps=8)


@pytest.mark.parametrize("batch", range(1, MAX_COLUMNS + 1))
def test_steps_repeat_and_take_the_top_experts(bench, batch):
    bench.assert_repeats(batch)
    if bench.rig.geometry.experts:
        bench.assert_top_experts(batch, layer=1, steps=10)
