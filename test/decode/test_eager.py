import math
from dataclasses import replace

import pytest
import torch

from mk_runtime.cache.pools import KvPools
from mk_runtime.decode.eager import EagerDecoder
from mk_runtime.decode.interface import Row
from mk_runtime.forward.model import Chunk, Forward
from mk_runtime.models.dummy import dummy_weights
from mk_runtime.sampling.params import Sampling
from mk_runtime.sampling.sampler import sample
from support.paged import north_spec

SPEC = north_spec(3, hidden_size=32, intermediate_size=8, vocab_size=300, head_dim=8)


@pytest.fixture
def pools():
    return KvPools.allocate(SPEC, [4, 4], torch.float32, torch.device("cpu"))


@pytest.fixture
def forward(pools):
    return Forward(SPEC, dummy_weights(SPEC, torch.float32, "cpu"), pools)


def row(page=1, **changes):
    return replace(Row(5, 0, 6, frozenset(), Sampling(), [[page], [page]]), **changes)


def drain(decoder):
    return [pair for emitted in iter(lambda: decoder.poll(0), []) for pair in emitted]


def decode(forward, rows):
    decoder = EagerDecoder(forward)
    decoder.resume(rows)
    emitted = drain(decoder)
    return [[each.token for owner, each in emitted if owner == index] for index in range(len(rows))]


def test_rows_end_alone_on_their_length_or_a_stop_token(forward):
    (free,) = decode(forward, [row()])
    rows = [row(1, remaining=1), row(2, stop_tokens=frozenset({free[2]})), row(3)]
    assert len(free) == 6
    assert decode(forward, rows) == [free[:1], free[:3], free]


def test_the_batch_waits_for_a_page_in_each_pool(forward):
    decoder, starved = EagerDecoder(forward), row(position=62)
    decoder.resume([starved, row(3)])
    assert len(drain(decoder)) == 2 * 2
    decoder.grant(0, [[2], []])
    assert drain(decoder) == []
    decoder.grant(0, [[], [2]])
    assert len(drain(decoder)) == 2 * 4
    assert starved.pages == [[1], [1]]


def test_nothing_is_decoded_while_parked(forward):
    decoder = EagerDecoder(forward)
    decoder.resume([row()])
    assert decoder.poll(0)
    assert decoder.park() + decoder.poll(0) == []


def test_a_draw_uses_the_position_of_the_new_token(forward):
    for seed in range(5):
        start = row(sampling=Sampling(temperature=5, seed=seed), remaining=1)
        logits = forward.all_logits([Chunk([start.token], 0, start.pages)])
        assert decode(forward, [start]) == [[sample(logits, [start.sampling], [1])[0].token]]


def test_a_row_with_broken_logits_ends_alone(forward, pools):
    (healthy,) = decode(forward, [row(2)])
    pools.tensors[0][:, :, 1] = math.nan
    assert decode(forward, [row(1, position=3), row(2)]) == [[0], healthy]


def test_warm_up_leaves_the_pools_as_they_were(forward, pools):
    forward.warm_up()
    assert not any(pool.any() for pool in pools.tensors)
