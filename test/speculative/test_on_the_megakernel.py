"""The scheduler process with a small EAGLE head on the megakernel: on a GPU, and emulated."""

import contextlib
from dataclasses import replace

import pytest
import torch

from mk_frontend.messages import Generate
from mk_runtime.cache.draft_pools import allocate_shared_pools
from mk_runtime.decode.threaded import ThreadedDecoder
from mk_runtime.forward.model import Chunk, Forward
from mk_runtime.runner.model_runner import ModelRunner
from mk_runtime.sizes import PAGE_TOKENS, pages_for
from mk_runtime.speculative.draft_model import DraftModel
from scheduler.test_grammars import Checksum
from speculative.test_draft_model import DRAFTS, eagle, prompt, untimed  # noqa: F401
from support.checkpoints import reference_logprobs, small_checkpoint
from support.draft_heads import reference_chains, small_head
from support.emulated_server import emulated_server
from support.kernel_rig import relative_errors
from support.scripted_link import serve

pytestmark = pytest.mark.slow

ON_GPU = pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.nvcc])
VOCABULARY = 32
"""So that a mask is one word, and a random head is sometimes right."""


@pytest.fixture(scope="module")
def target():
    """Every token takes every expert, so that rounding cannot flip the routing."""
    sizes = {"hidden_size": 128, "head_dim": 128, "vocab_size": VOCABULARY, "num_hidden_layers": 2}
    sizes |= {"prefix_dense_intermediate_size": 64, "intermediate_size": 64}
    return small_checkpoint(**sizes, num_experts_per_tok=8)


@pytest.fixture(params=["cpu", ON_GPU])
def options(request, target):
    chosen = eagle(target, dtype="bfloat16", max_running_requests=2, decode_backend="megakernel")
    with emulated_server(4, [8]) if request.param == "cpu" else contextlib.nullcontext():
        yield replace(chosen, device=request.param, skip_kernel_check=request.param == "cpu")


class Watch:
    """Notes each guess, and checks at every park what the draft model has left in its pages."""

    def __init__(self, monkeypatch):
        self.guesses, self.checked_entries, self.looked_up = [], 0, 0
        for owner, name in [(ModelRunner, "start_decoder"), (ThreadedDecoder, "resume")]:
            monkeypatch.setattr(owner, name, self._before(getattr(owner, name), name))
        poll, park = ThreadedDecoder.poll, ThreadedDecoder.park
        monkeypatch.setattr(ThreadedDecoder, "poll", lambda *args: self._take(poll(*args)))
        monkeypatch.setattr(ThreadedDecoder, "park", lambda it: self._check(self._take(park(it))))

    def _before(self, method, name):
        def wrapper(owner, argument):
            if name == "resume":
                self._rows = [(row, list(row.history)) for row in argument]
            else:
                self._runner = owner
            return method(owner, argument)

        return wrapper

    def _take(self, emitted):
        for index, sampled in emitted:
            _, tokens = self._rows[index]
            if sampled.by_model:
                start = len(tokens) - sampled.draft_index
                self.guesses.append((tokens[:start], tokens[start:], sampled.draft_token))
            self.looked_up += sampled.draft_token >= 0 and not sampled.by_model
            tokens.append(sampled.token)
        return emitted

    def _check(self, emitted):
        for row, tokens in self._rows:
            new = range(row.position, len(tokens) - 1)
            if new and len(tokens) <= PAGE_TOKENS * len(row.pages[0]):
                found = self._entries(self._runner.draft_model.pools, row.pages, new)
                for ours, theirs in zip(found, self._prefilled(tokens[:-1], new), strict=True):
                    assert relative_errors(ours, theirs).max() < 0.1
                self.checked_entries += len(new)
        return emitted

    def _prefilled(self, tokens, positions):
        runner, model, count = self._runner, self._runner.draft_model, pages_for(len(tokens))
        specs, place = (runner.spec, model.pools.spec), runner.placement
        pools = allocate_shared_pools(*specs, [count + 1] * 2, *[place.dtype] * 2, place.device)
        chunk = Chunk(tokens, 0, [list(range(1, count + 1))] * 2)
        hidden = Forward(runner.spec, runner._weights, pools.target, plain=True).hidden([chunk])
        DraftModel(model.weights, pools.draft, plain=True).follow([chunk], [hidden])
        return self._entries(pools.draft, chunk.pages, positions)

    @staticmethod
    def _entries(pools, tables, positions):
        """The draft model's KV at each position, and the hidden states of their pages."""
        entries, offsets = zip(*(divmod(each, PAGE_TOKENS) for each in positions), strict=True)
        kv = pools.tensors[1][:, :, [tables[1][each] for each in entries], :, list(offsets)]
        return kv.flatten(1).float(), pools.last_hidden[[tables[0][e] for e in entries]].float()


@pytest.fixture
def watch(monkeypatch, untimed):  # noqa: F811
    return Watch(monkeypatch)


def test_guesses_and_kv_cold_cached_after_rejections_and_across_edges(options, target, watch):
    """The first request crosses the edge of a page, and the second starts to slide its window."""
    first = Generate("first", prompt(55, 1, VOCABULARY), 16)
    second = Generate("second", prompt(94, 2, VOCABULARY), 11)
    warm = Generate("warm", [*second.prompt[:64], 5], 8)
    options = replace(options, simulate_accept_length=2.5)
    outputs = serve(options, [[first, second], [warm]]).outputs

    assert outputs["warm"].cached_tokens == 64
    assert sum(outputs["first"].accepted_drafts[1:]) >= 4
    assert watch.checked_entries == 15 + 10 + 7 and len(watch.guesses) > 25
    known = [tokens for tokens, _, _ in watch.guesses]
    gaps = [
        logits[len(drafted)].max() - logits[len(drafted), guess]
        for (_, drafted, guess), logits in zip(
            watch.guesses, reference_chains(target, small_head(target), known, DRAFTS), strict=True
        )
        if drafted == logits[: len(drafted)].argmax(1).tolist()  # Rounding may break a near-tie.
    ]
    assert len(gaps) > 20 and max(gaps) < 0.15


def test_answers_with_a_grammar_penalties_and_copies(options, target, watch):
    hot = {"temperature": 30.0, "logprobs": True}
    repeated = prompt(9, 3, VOCABULARY) * 3
    requests = [
        Generate("masked", prompt(58, 4, VOCABULARY), 14, constraint=Checksum(-1), **hot),
        Generate("hot", prompt(20, 5, VOCABULARY), 14, **hot),
        Generate("greedy", prompt(9, 6, VOCABULARY), 6, logprobs=True),
        Generate("copying", repeated, 5, logit_bias={repeated[0]: 50.0}, frequency_penalty=0.1),
    ]
    outputs = serve(replace(options, speculative_fixed_length=True), [requests]).outputs

    assert outputs["masked"].tokens == requests[0].constraint.tokens
    assert all(len(outputs[name].accepted_drafts) > 1 for name in ("masked", "hot"))
    assert watch.looked_up > 0 and watch.checked_entries == 13 + 13 + 5 + 4
    for request in requests[1:3]:
        output = outputs[request.id]
        (logits,) = reference_logprobs(target, [[*request.prompt, *output.tokens]])
        rows = (logits[len(request.prompt) - 1 : -1] / (request.temperature or 1)).log_softmax(1)
        expected = rows[range(len(rows)), output.tokens]
        found = torch.tensor([each.logprob for each in output.logprobs])
        assert (found - expected).abs().max() < 0.15 / (request.temperature or 1)


@pytest.mark.parametrize("options", [ON_GPU], indirect=True)
def test_start_up_checks_the_kernel_and_times_the_cycle(options, caplog):
    caplog.set_level("INFO")
    options = replace(options, skip_kernel_check=False, context_length=128)
    outputs = serve(options, [[Generate("one", prompt(9, 7, VOCABULARY), 3)]]).outputs
    assert "The megakernel agrees with the forward pass" in caplog.text
    assert "Drafting up to 3 tokens with the draft model too." in caplog.text
    assert len(outputs["one"].tokens) == 3
