"""North's page accounting on an 80 GB H100 with default flags. No KV is computed."""

import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from mk_frontend.messages import Generate
from mk_frontend.options import Options
from mk_runtime.cache.block_tables import PagedCache
from mk_runtime.cache.groups import cache_groups
from mk_runtime.errors import StartupError
from mk_runtime.models.config import spec_from_config
from mk_runtime.models.loader.memory import weight_bytes
from mk_runtime.runner.memory_plan import GIB, Memory, choose_limits, size_pools
from mk_runtime.runner.placement import Placement
from mk_runtime.sampling.params import Sampled
from mk_runtime.scheduler.loop import Scheduler
from mk_runtime.scheduler.prefill_budget import PrefillCost, PrefillPacer
from mk_runtime.sizes import PAGE_TOKENS

CONFIG = Path(__file__).parents[1] / "data" / "north-mini-code.json"
NORTH = spec_from_config(json.loads(CONFIG.read_text()))
GROUPS = cache_groups(NORTH, torch.bfloat16)
H100 = Placement(torch.device("cuda"), torch.bfloat16, "megakernel")
TOTAL = int(79.2 * GIB)
WEIGHTS = weight_bytes(NORTH, torch.bfloat16)
CUDA_CONTEXT = int(0.6 * GIB)
K = 1024


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))


def pools(free=TOTAL - WEIGHTS - CUDA_CONTEXT, **flags):
    options = Options("north", **flags)
    limits = choose_limits(options, NORTH, H100)
    return size_pools(options, NORTH, H100, limits, Memory(free, TOTAL))


class Server:
    """Stands in for prefiller and decoder, and always draws token 1."""

    def __init__(self):
        self.now = 0.0
        self.outputs = defaultdict(list)
        self.batch_sizes = []
        self.cache = PagedCache(GROUPS, pools())
        pacer = PrefillPacer(PrefillCost(NORTH), 8192, lambda: self.now)
        self.scheduler = Scheduler(self.cache, self, self, pacer, 500_000, self.send, None, 32)

    def run(self, slices, halfway):
        self.now += 0.001
        for part in slices:
            if part.is_last:
                part.request.accept(Sampled(1, 0.0))

    def resume(self, rows):
        self.batch_sizes.append(len(rows))

    def grant(self, row, pages):
        pass

    def poll(self, timeout):
        self.now += 0.004
        return [(row, Sampled(1, 0.0)) for row in range(self.batch_sizes[-1])]

    def park(self):
        return []

    def send(self, outputs):
        for output in outputs:
            self.outputs[output.id].append(output)

    def serve(self, prompts, new_tokens):
        for row, prompt in enumerate(prompts):
            self.scheduler.submit(Generate(str(row), prompt, new_tokens))
        while not self.scheduler.idle:
            self.scheduler.step()
        answers = [self.outputs.pop(str(row)) for row in range(len(prompts))]
        return [replace(each[-1], tokens=[t for o in each for t in o.tokens]) for each in answers]


def random_prompts(count, length, seed=0):
    return np.random.default_rng(seed).integers(2, NORTH.vocab_size, (count, length)).tolist()


@pytest.mark.parametrize(
    ("rows", "length", "new_tokens"),
    [(4, 120 * K, 4 * K), (1, 256 * K, K), (16, 8 * K, 8 * K), (32, K, K)],
)
def test_these_batches_decode_at_once(rows, length, new_tokens):
    server = Server()
    answers = server.serve(random_prompts(rows, length), new_tokens)
    assert [(len(each.tokens), each.retractions) for each in answers] == [(new_tokens, 0)] * rows
    assert server.batch_sizes.count(rows) == 1, "The whole batch was parked, or never ran."


def test_four_long_conversations_stay_warm_without_their_reasoning():
    server = Server()
    prompts = random_prompts(4, 120 * K)
    server.serve(prompts, 200)
    for turn in range(1, 6):
        cached = len(prompts[0]) // PAGE_TOKENS * PAGE_TOKENS
        prompts = [a + b for a, b in zip(prompts, random_prompts(4, 850, turn), strict=True)]
        assert [each.cached_tokens for each in server.serve(prompts, 200)] == [cached] * 4


def test_flags_size_the_pools():
    assert pools(max_total_tokens=100_000)[0] == 100_000 // PAGE_TOKENS
    assert pools(max_total_tokens=64_000, swa_full_tokens_ratio=0.25) == (1000, 250)
    for flags in ({}, {"swa_full_tokens_ratio": 0.5}):
        pages = pools(mem_fraction_static=0.8, **flags)
        pool_bytes = np.dot(np.add(pages, 1), [group.page_bytes for group in GROUPS])
        assert 0.799 < (WEIGHTS + pool_bytes) / TOTAL <= 0.8
    assert pools(mem_fraction_static=1.0) == pools()


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"mem_fraction_static": 0.7}, "--mem-fraction-static 0.7"),
        ({"max_total_tokens": 63}, "--max-total-tokens"),
        ({"swa_full_tokens_ratio": 1e-6}, "--swa-full-tokens-ratio"),
        ({"chunked_prefill_size": 400_000}, "--chunked-prefill-size"),
        ({"free": GIB}, "Too little memory"),
        ({"context_length": 500_001}, "--context-length"),
    ],
)
def test_a_size_that_cannot_work_is_one_sentence_that_names_its_flag(flags, named):
    with pytest.raises(StartupError, match=named) as error:
        pools(**flags)
    assert ". " not in str(error.value)
