"""The kernel at North's real widths, against transformers in float32 and in BF16."""

import random
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from mk_runtime.megakernel.tools.synthetic import load_batch, only_experts
from mk_runtime.sizes import MAX_COLUMNS
from support.kernel_builds import Build
from support.kernel_rig import FIVE_LAYERS, relative_errors

pytestmark = [pytest.mark.gpu, pytest.mark.nvcc]

STEPS = 200
# Page edges, the window's edge, and far past it. A length of 0 is a context of one token.
LENGTHS = [4000, 0, 9000, 63, 1, 4095, 700, 4200, 262_144, 64, 4096, 20_000]
LENGTHS += [37 * n * n % 3001 for n in range(len(LENGTHS), MAX_COLUMNS)]


@pytest.fixture(scope="module", params=[Build(FIVE_LAYERS)], ids=["north"])
def build(request):
    return request.param


@pytest.mark.parametrize("batch", range(1, MAX_COLUMNS + 1))
def test_every_batch_size_is_as_accurate_as_bf16(bench, batch):
    bench.assert_accurate([(batch + column) % len(LENGTHS) for column in range(batch)], steps=3)


@pytest.mark.parametrize("sequences", [[0], [1], [8], range(8), range(MAX_COLUMNS)], ids=str)
def test_200_steps_stay_accurate(bench, sequences):
    bench.assert_accurate(sequences, STEPS)


@pytest.mark.parametrize(
    "sequences", [[None, 2], [None] * 9 + [3, None, 0], [4] + [None] * 30 + [2]]
)
def test_idle_columns_are_skipped(bench, sequences):
    bench.assert_accurate(sequences, steps=3)


@pytest.mark.parametrize("batch", range(1, MAX_COLUMNS + 1))
def test_the_same_batch_gives_the_same_bits(bench, batch):
    bench.assert_repeats(batch)


NEIGHBOUR = """
import torch
matrix = torch.randn(1024, 1024, device="cuda")
print(flush=True)
while True:
    (matrix @ matrix).sum().item()
"""


def test_steps_repeat_beside_another_process(bench):
    """Context switches stall reads of shared memory for long enough to expose a missing fence."""
    first = next(bench.decode(range(MAX_COLUMNS), 1, forced_layers=0))
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], stdout=subprocess.PIPE) as neighbour:
        try:
            assert neighbour.stdout.readline()
            for _ in range(3000):
                bench.kernel.launch(MAX_COLUMNS)
                assert torch.equal(bench.kernel.logits, first)
        finally:
            neighbour.kill()


@pytest.mark.parametrize("batch", [1, 5, MAX_COLUMNS])
@pytest.mark.parametrize("layer", [1, 4])
def test_routing_takes_the_top_experts(bench, batch, layer):
    bench.assert_top_experts(batch, layer, steps=20)


def test_a_column_of_nans_leaves_the_others_alone(bench):
    bench.assert_nans_stay_in_their_column([0, 6, 2])


def churn(bench, total_steps, seed):
    """Requests join free columns and leave again. Returns the worst error, and a checksum."""
    rig, kernel, choose = bench.rig, bench.kernel, random.Random(seed)
    allowed = only_experts(bench.experts, 128)
    limits = 1.5 * bench.bf16_errors.amax(1)
    worst, checksum = limits.new_zeros(()), rig.tokens.new_zeros(())
    running, done = {}, 0  # column: (sequence, its next step, the step at which it leaves)
    while done < total_steps:
        wanted = choose.randint(1, MAX_COLUMNS) if choose.random() < 0.02 else choose.randint(1, 2)
        while len(running) < wanted:
            column = min(set(range(MAX_COLUMNS)) - set(running))
            busy = {sequence for sequence, _, _ in running.values()}
            sequence = choose.choice(sorted(set(range(len(LENGTHS))) - busy))
            rig.forget_new_tokens([sequence])
            running[column] = sequence, 0, choose.randint(1, STEPS)
        contexts = [None] * (max(running) + 1)
        for column, (sequence, step, _) in running.items():
            contexts[column] = replace(rig.contexts[sequence], length=LENGTHS[sequence] + step)
        load_batch(kernel.state, contexts)
        columns = rig.tokens.new_tensor(list(running))
        sequences, steps, _ = rig.tokens.new_tensor(list(running.values())).T
        length = min(total_steps - done, *(end - step for _, step, end in running.values()))
        for _ in range(length):
            kernel.tokens[columns] = rig.tokens[sequences, steps].int()
            bench.allowed[:, columns] = allowed[sequences, steps].transpose(0, 1)
            kernel.launch(len(contexts))
            logits = kernel.logits[columns]
            errors = relative_errors(logits, bench.logits[sequences, steps])
            worst = worst.maximum((errors / limits[sequences]).max())
            checksum += logits.view(torch.int64).sum()
            kernel.positions.add_(kernel.positions >= 0)
            steps += 1
        done += length
        running = {
            c: (s, at + length, end) for c, (s, at, end) in running.items() if at + length < end
        }
    return worst.item(), checksum.item()


def test_100000_steps_of_joining_and_leaving_are_accurate_and_repeat(bench):
    first, second = (churn(bench, 50_000, seed=0) for _ in range(2))
    print(f"worst error, as a share of its limit: {first[0]:.2f}")
    assert first[0] <= 1
    assert first == second
