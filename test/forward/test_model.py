import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from mk_runtime.forward.model import Forward, Routing, activation_bytes
from mk_runtime.models.dummy import dummy_weights
from mk_runtime.sampling.logprobs import score_tokens
from mk_runtime.sampling.params import Sampling
from mk_runtime.sampling.sampler import sample
from support.paged import PagedSequences, north_spec, random_tokens

NARROW = {"hidden_size": 32, "intermediate_size": 8, "num_experts": 8, "num_experts_per_tok": 2}


def build(spec, length):
    paged = PagedSequences(spec, [length])
    return Forward(spec, dummy_weights(spec, torch.float32, "cpu"), paged.pools), paged


def test_routing_is_recorded_and_forced():
    forward, paged = build(north_spec(3, vocab_size=100, head_dim=8, **NARROW), 10)
    chunks, recorded = [paged.chunk(0, range(10), 0)], Routing()
    free = forward.hidden(chunks, recorded)
    assert list(recorded.chosen) == [1, 2]
    assert recorded.chosen[2].sort().values.equal(recorded.logits[2].topk(2).indices.sort().values)
    assert forward.hidden(chunks, Routing(forced=recorded.chosen)).equal(free)

    other = recorded.chosen[2].clone()
    other[4] = (other[4] + 1) % 8
    moved = (forward.hidden(chunks, Routing(forced={2: other})) - free).norm(dim=1) > 1e-3
    assert moved.nonzero().tolist() == [[4]]


def test_the_later_layers_kv_is_not_touched_until_halfway():
    forward, paged = build(north_spec(5, vocab_size=100, head_dim=8, **NARROW), 80)
    forward.hidden([paged.chunk(0, range(70), 0)])
    late = [each for layer in range(2, 5) for each in paged.pools.layer(layer)]
    on_host = [each.clone() for each in late]
    chunks = [paged.chunk(0, range(10), 70)]
    expected = forward.hidden(chunks)
    for each in late:
        each.fill_(torch.nan)
    assert forward.hidden(chunks, halfway=lambda: torch._foreach_copy_(late, on_host)).equal(
        expected
    )


def peak_bytes(job):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        job()
    changes = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return torch.tensor([event.nbytes() for event in changes]).cumsum(0).max().item()


@pytest.mark.parametrize(
    ("vocab_size", "cached", "new", "dense_width"),
    [(64, 100_000, 256, 8), (64, 0, 4000, 3072), (65_536, 0, 600, 8)],
    ids=["long context", "long chunk", "large vocabulary"],
)
def test_memory_stays_within_the_bound(vocab_size, cached, new, dense_width):
    spec = north_spec(
        2,
        vocab_size=vocab_size,
        prefix_dense_intermediate_size=dense_width,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        **NARROW,
    )
    forward, paged = build(spec, cached + new)
    for pool in paged.pools.tensors:
        pool.normal_()
    (tokens,) = random_tokens(spec, [new])

    def run_score_and_sample():
        hidden = forward.hidden([paged.chunk(0, tokens, cached)])
        score_tokens(forward.logits, hidden, tokens, top_logprobs=5)
        sample(forward.logits(hidden[:128]), [Sampling(1, top_p=0.9)] * 128, range(128))

    bound = activation_bytes(spec, torch.float32, torch.device("cpu"), new)
    assert bound / 4 < peak_bytes(run_score_and_sample) <= bound
