"""Steps with several positions of a sequence, at real widths, to the standard of plain steps."""

import pytest

from support.kernel_builds import Build
from support.kernel_rig import OTHERS

pytestmark = [pytest.mark.gpu, pytest.mark.nvcc]

MODELS = ["north-fp8", "small-sequential", "qwen3.8-27b-fp8", "qwen3.6-35b-a3b-fp8"]
STEPS = 70
LENGTHS = [4090, 0, 9000, 60, 131_072, 4155, 700, 63, *range(100, 900, 100)]


@pytest.fixture(
    scope="module", params=[Build(OTHERS[name], positions=8) for name in MODELS], ids=MODELS
)
def build(request):
    return request.param


@pytest.mark.parametrize("positions", range(2, 9))
@pytest.mark.parametrize("sequence", [0, 1, 4])
def test_one_row(bench, sequence, positions):
    bench.assert_drafts_accurate([sequence], [positions], steps=10)


@pytest.mark.parametrize("lengths", [[8, 1], [8, 8, 3, 8], [4, 1, 2, 3] * 2, [2] * 16], ids=str)
def test_ragged_drafts(bench, lengths):
    bench.assert_drafts_accurate(range(len(lengths)), lengths, steps=10)


@pytest.mark.parametrize("batch", [2, 3, 7, 16])
def test_steps_without_drafts(bench, batch):
    bench.assert_accurate(range(batch), steps=5)
    bench.assert_repeats(batch)
