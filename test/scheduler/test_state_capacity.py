"""How an 80 GB H100's memory is split between KV and states, for Qwen's hybrids in FP8."""

import pytest
import torch

from mk_frontend.options import Options
from mk_runtime.cache.groups import cache_groups
from mk_runtime.cache.states import state_bytes
from mk_runtime.errors import StartupError
from mk_runtime.models.config import spec_from_config
from mk_runtime.models.loader.memory import weight_bytes
from mk_runtime.runner.memory_plan import GIB, Memory, choose_limits, size_pools, within_slots
from mk_runtime.runner.placement import Placement
from support.paged import BLOCK_SCHEME, real_config

H100 = Placement(torch.device("cuda"), torch.bfloat16, "megakernel")
TOTAL, CUDA_CONTEXT = int(79.2 * GIB), int(0.6 * GIB)


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))


def plan(name="qwen3.8-27b", **flags):
    """Tokens of KV, slots and rows."""
    spec = spec_from_config(real_config(name) | {"quantization_config": BLOCK_SCHEME})
    options, free = Options(name, **flags), TOTAL - CUDA_CONTEXT - weight_bytes(spec, H100.dtype)
    limits = choose_limits(options, spec, H100)
    pages, slots = size_pools(options, spec, H100, limits, Memory(free, TOTAL))
    (group,) = cache_groups(spec, H100.dtype)
    assert (pages + 1) * group.page_bytes + (slots + 1) * state_bytes(spec) < free - 3 * GIB
    return 64 * pages, slots, within_slots(limits, options, slots).rows


@pytest.mark.parametrize(("name", "conversations"), [("qwen3.8-27b", 4), ("qwen3.6-35b-a3b", 12)])
def test_default_flags_hold_long_conversations_and_a_full_batch(name, conversations):
    tokens, slots, rows = plan(name)
    assert tokens // 125_000 >= conversations
    assert slots >= 2 * rows == 64


def test_fewer_slots_give_more_kv_and_fewer_rows():
    tokens, *rest = plan(max_mamba_cache_size=16)
    assert tokens > plan()[0] and rest == [16, 8]
    assert plan(disable_radix_cache=True)[1:] == (32, 32)
    assert plan(max_running_requests=2)[1:] == (12, 2)


@pytest.mark.parametrize(("slots", "words"), [(1, "at least 2"), (500, "no memory for KV")])
def test_a_number_of_slots_that_cannot_work_is_refused(slots, words):
    with pytest.raises(StartupError, match=f"--max-mamba-cache-size .*{words}"):
        plan(max_mamba_cache_size=slots)
