"""The scheduler process with a small EAGLE head, against a head made of transformers' layers."""

import random

import pytest
import torch

from mk_frontend.messages import Generate
from mk_frontend.options import Options
from mk_runtime.decode.eager import EagerDecoder
from mk_runtime.runner.cycle_timing import CycleTimer
from mk_runtime.runner.model_runner import ModelRunner
from mk_runtime.scheduler import process
from mk_runtime.speculative import draft_model
from mk_runtime.speculative.model_policy import CycleCosts
from scheduler.test_grammars import Checksum
from support.checkpoints import small_checkpoint
from support.draft_heads import reference_chains, small_head
from support.scripted_link import serve

pytestmark = pytest.mark.slow

DRAFTS = 3


def eagle(target, **options):
    drafting = {"speculative_algorithm": "EAGLE", "speculative_num_draft_tokens": DRAFTS + 1}
    drafting |= {"speculative_draft_model_path": str(small_head(target))}
    return Options(str(target), device="cpu", **{"max_total_tokens": 768} | drafting | options)


def prompt(length, seed=0, vocabulary=512):
    return random.Random(seed).choices(range(vocabulary), k=length)


@pytest.fixture
def untimed(monkeypatch):
    monkeypatch.setattr(ModelRunner, "time_steps", lambda *_: {1: 1.0, 32: 2.0})
    monkeypatch.setattr(CycleTimer, "costs", lambda *_: CycleCosts(0.1, 1.0, 0.0, 0.0))
    monkeypatch.setattr(process, "warm_up", lambda *_: None)


@pytest.fixture
def chains(monkeypatch, untimed):
    """The draft model's logits for each row of each step, by the row's tokens."""
    found, passes = {}, []
    ask, sample = EagerDecoder._ask_model, draft_model.sample

    def noting_sample(logits, *rest):
        passes.append(iter(logits.clone()))
        return sample(logits, *rest)

    def noting_ask(self, indices):
        passes.clear()
        guesses = ask(self, indices)
        for index in indices:
            count = sum(guess >= 0 for guess in guesses[index])
            logits = torch.stack([next(each) for each in passes[:count]])
            found.setdefault(tuple(self._running[index].history), []).append(logits)
        return guesses

    monkeypatch.setattr(draft_model, "sample", noting_sample)
    monkeypatch.setattr(EagerDecoder, "_ask_model", noting_ask)
    return found


def assert_as_the_reference(chains, target):
    """It checks every guess that follows a page's edge closely, and a share of the others."""
    checked = [each for i, each in enumerate(chains) if (len(each) + 2) % 64 < 7 or i % 9 == 0]
    assert len(checked) >= 8
    references = reference_chains(target, small_head(target), checked, DRAFTS)
    for tokens, expected in zip(checked, references, strict=True):
        for logits in chains[tokens]:
            torch.testing.assert_close(logits, expected[: len(logits)], atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["cohere2_moe", "llama"])
def test_logits_cold_cached_preempted_and_from_the_host(chains, family):
    target, long = small_checkpoint(family), prompt(192, seed=1)
    # Simulated acceptance mixes accepted and rejected guesses, which a random head would not.
    options = eagle(target, simulate_accept_length=2.3, chunked_prefill_size=90, hicache_ratio=4)
    rounds = [
        [Generate("cold", long[:150], 50), Generate("one", [7], 70)],
        [Generate("warm", long[:129], 8)],
        [Generate(f"crowded{i}", prompt(100, seed=10 + i), 160) for i in range(3)],
        [Generate("restored", long[:129], 8)],
    ]
    outputs = serve(options, rounds).outputs

    assert outputs["warm"].cached_tokens == 128
    assert any(outputs[f"crowded{i}"].retractions for i in range(3))
    assert outputs["restored"].restored_tokens > 0
    assert_as_the_reference(chains, target)


def test_a_turn_that_begins_with_pages_filled_by_decoding(chains):
    target = small_checkpoint()
    options, first = eagle(target, simulate_accept_length=3.4), Generate("first", prompt(30), 120)
    said = [*first.prompt, *serve(options, [[first]]).outputs["first"].tokens]
    chains.clear()
    outputs = serve(options, [[first], [Generate("next", [*said[:128], 5, 6], 20)]]).outputs
    assert outputs["next"].cached_tokens == 128
    assert_as_the_reference(chains, target)


def varied_requests():
    """With 16 tokens, even a random head is often right."""
    options = [
        {},
        {"temperature": 5.0},
        {"temperature": 5.0, "top_p": 0.9, "top_k": 12, "stop_tokens": frozenset({9})},
        {"temperature": 5.0, "frequency_penalty": 0.2, "repetition_penalty": 1.1},
        {"temperature": 5.0, "constraint": Checksum(55)},
        {"constraint": Checksum(-1), "prompt_logprobs_from": 1},
    ]
    return [
        Generate(str(i), prompt(30 + 7 * i, i, 16), 70, seed=i, logprobs=True, **each)
        for i, each in enumerate(options)
    ]


def test_drafts_change_no_result(untimed):
    def logprobs(output):
        return [each.logprob for each in [*output.prompt_logprobs, *output.logprobs]]

    target = small_checkpoint(vocab_size=16)
    options = eagle(target, speculative_fixed_length=True)
    drafted = serve(options, [varied_requests()]).outputs
    plain = serve(Options(str(target), device="cpu"), [varied_requests()]).outputs
    for name, expected in plain.items():
        assert (drafted[name].tokens, drafted[name].finish) == (expected.tokens, expected.finish)
        assert logprobs(drafted[name]) == pytest.approx(logprobs(expected), abs=1e-3)
    assert all(len(drafted[name].accepted_drafts) > 1 for name in "134")


@pytest.mark.parametrize("length", [1, 1.5, 2.5, 4])
def test_simulated_acceptance_has_the_length_asked_for(untimed, length):
    options = eagle(small_checkpoint("llama"), load_format="dummy", simulate_accept_length=length)
    output = serve(options, [[Generate("one", prompt(20), 121)]]).outputs["one"]
    assert sum(output.accepted_drafts) == pytest.approx(120 / length, abs=1)


def test_a_head_that_is_never_right_is_switched_off(chains, caplog):
    caplog.set_level("INFO")
    options = eagle(small_checkpoint("llama"))
    rounds = [[Generate(name, prompt(20), 100, temperature=0.3)] for name in "ab"]
    outputs = serve(options, rounds).outputs
    assert "The draft model is switched off" in caplog.text
    assert sum(map(len, chains.values())) == 64
    assert outputs["a"].tokens == outputs["b"].tokens


def test_start_up_times_the_draft_model(caplog):
    caplog.set_level("INFO")
    link = serve(eagle(small_checkpoint("llama"), max_running_requests=2))
    assert "Drafting up to 3 tokens with the draft model too." in caplog.text
    assert link.info.details["speculative_num_draft_tokens"] == DRAFTS + 1
