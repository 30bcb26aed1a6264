"""A draft model's kernel and its whole cycle: at real widths on a GPU, and small when emulated.

Nothing here imports SGLang.
"""

import contextlib

import numpy as np
import pytest
import torch

from decode.driving import as_mask, by_row, collect
from mk_runtime.megakernel.verify.order import legal_order
from mk_runtime.megakernel.verify.reference import ReferenceInterpreter
from mk_runtime.models.quantization.fp8_rows import FP8
from support.draft_rig import POSITIONS, eagle_rig, mtp_rig
from support.emulated_server import emulated_server
from support.kernel_rig import NORTH, hybrid, relative_errors
from support.paged import BLOCK_SCHEME, real_config

pytestmark = pytest.mark.slow

# Every token takes every expert, so that rounding cannot flip the routing.
TARGET = NORTH | {"num_hidden_layers": 2, "layer_types": NORTH["layer_types"][:2], "num_experts": 8}
HEAD = real_config("north-mini-code-eagle")
SMALL = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 64, "sliding_window": 100}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
SMALL_TARGET = TARGET | SMALL | {"prefix_dense_intermediate_size": 64, "eos_token_id": 3}
MTP = {"quantization_config": BLOCK_SCHEME, "vocab_size": 8192}
DENSE_MTP = hybrid("qwen3.8-27b", "lf", **MTP)
EXPERTS_MTP = hybrid("qwen3.6-35b-a3b", "lf", **MTP, num_experts=8)
SMALL_MTP = EXPERTS_MTP | {"vocab_size": 512, "hidden_size": 128, "head_dim": 128}
SMALL_MTP |= {"num_attention_heads": 2, "num_key_value_heads": 1}
SMALL_MTP |= {"num_experts": 2, "num_experts_per_tok": 2}
SMALL_MTP |= {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
# A recurrent layer is slow to emulate, and test_hybrid_serving.py has one with MTP.
SMALL_MTP |= {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
ON_GPU = [pytest.mark.gpu, pytest.mark.nvcc]
BF16 = torch.bfloat16


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((SMALL_TARGET, HEAD | SMALL, BF16, "cpu"), id="emulated"),
        pytest.param((TARGET, HEAD, BF16, "cuda:0"), id="north", marks=ON_GPU),
        pytest.param((TARGET, HEAD, FP8, "cuda:0"), id="north-fp8-kv", marks=ON_GPU),
        pytest.param((SMALL_MTP, None, BF16, "cpu"), id="mtp-emulated"),
        pytest.param((DENSE_MTP, None, BF16, "cuda:0"), id="mtp-27b", marks=ON_GPU),
        pytest.param((EXPERTS_MTP, None, BF16, "cuda:0"), id="mtp-35b", marks=ON_GPU),
    ],
)
def rig(request, tmp_path_factory):
    target, head, kv_dtype, device = request.param
    builds = [1, 8] if head else [8]
    with emulated_server(4, builds) if device == "cpu" else contextlib.nullcontext():
        if head:
            yield eagle_rig(target, head, tmp_path_factory.mktemp("head"), kv_dtype, device)
        else:
            yield mtp_rig(target, kv_dtype, device)


def tolerance(rig):
    """Of the logits' relative error. The head is an FP8 copy, which alone gives 3%."""
    return 0.15 if rig.drafter.geometry.fp8_kv else 0.08


@pytest.mark.parametrize("positions", [1, POSITIONS])
@pytest.mark.parametrize("place", ["first entry", "page edge", "past the window"])
def test_logits_against_transformers_and_the_reference_interpreter(rig, place, positions):
    length = {"first entry": 1, "page edge": 62, "past the window": rig.window + 3}[place]
    kernel, tokens = rig.drafter, rig.prompt(length + positions)
    rig.prefill(0, tokens[:length])
    hidden, embedded = rig.hidden(tokens), rig.weights.embedding[tokens[length:]]
    inputs = [embedded, hidden[length - 1 : -1]]
    if (norms := rig.model.weights.input_norms) is not None:  # In a cycle, a launch applies them.
        inputs = [*map(rig.forward.norm, inputs, norms)]
    kernel.state.inputs[:positions] = torch.cat(inputs, 1)
    kernel.positions[:positions] = torch.arange(length, length + positions)
    tables = torch.tensor(rig.tables(0))
    kernel.page_tables[:, 0, : tables.shape[1]] = tables
    kernel.launch(1, positions)
    kernel.synchronize()
    found = kernel.logits[:positions].clone()
    for index, logits in enumerate(found):
        expected = rig.reference(tokens[: length + index + 1], hidden[: length + index])
        assert relative_errors(logits, expected) < tolerance(rig)

    # The logits hardly show a wrong RMS, as when lanes without rows add a bias to the squares.
    gains = rig.model.weights.model.final_norm.float() + rig.drafter.geometry.spec.centred_norms
    squares = (kernel.state.normed[0] / gains).square().sum().item()
    assert kernel.state.squares[0].sum().item() == pytest.approx(squares, rel=0.002)

    if place == "page edge" and positions == 1:
        kernel.logits.zero_(), kernel.positions[1:].fill_(-1)
        operands = kernel.geometry, rig.model.weights.model, kernel.pools, kernel.state
        interpreter = ReferenceInterpreter(*operands, drafting=kernel.operands.drafting)
        interpreter.run(task for _, _, task in legal_order(kernel.launcher(1).schedule))
        assert relative_errors(kernel.logits[0], found[0]) < tolerance(rig) / 3


def test_guesses_cold_and_resumed_after_rejections_and_across_edges(rig):
    """One row crosses the edge of a page, and the other starts to slide its window."""
    sequences, answers = [rig.prompt(56), rig.prompt(rig.window - 6)], [[], []]
    for index, tokens in enumerate(sequences):
        rig.prefill(index, tokens[:-1])
    with rig.decoder(simulated_length=2.5) as decoder:
        for count in (9, 11):
            decoder.resume([rig.row(i, tokens, count) for i, tokens in enumerate(sequences)])
            for index in range(2):
                decoder.limit_draft(index, POSITIONS - 1)
            for index, drawn in enumerate(by_row(collect(decoder, 2 * count) + decoder.park(), 2)):
                sequences[index] += [each.token for each in drawn]
                answers[index] += drawn

    for tokens, answer in zip(sequences, answers, strict=True):
        hidden = rig.hidden(tokens)
        assert all(each.by_model for each in answer)
        assert sum(each.draft_index > 0 for each in answer) >= 6
        for position, drawn in enumerate(answer, len(tokens) - len(answer)):
            logits = rig.reference(tokens[:position], hidden[: position - drawn.draft_index - 1])
            # Rounding may break a near-tie. A token at random is 3 to 5 deviations below the top.
            assert logits.max() - logits[drawn.draft_token] < 5 * tolerance(rig) * logits.std()


@pytest.mark.parametrize("masked", [False, True], ids=["free", "masked"])
def test_drafts_change_no_token(rig, masked):
    """At this temperature the noise decides, so guesses are right and rounding changes nothing."""

    def decode(decoder, draft):
        tokens, drawn = rig.prompt(58), []
        rig.prefill(0, tokens[:-1])
        decoder.resume([rig.row(0, tokens, 16, masked, temperature=100.0, seed=5)])
        decoder.limit_draft(0, draft)
        while len(drawn) < 16:
            if masked:
                last = drawn[-1].token if drawn else 0
                decoder.allow(0, as_mask(np.arange(rig.spec.vocab_size) % 4 != last % 4))
            drawn += [each for _, each in collect(decoder, 1)]
        assert decoder.park() == []
        return drawn

    with rig.decoder() as decoder:
        plain, drafted = decode(decoder, 0), decode(decoder, POSITIONS - 1)
    assert [each.token for each in drafted] == [each.token for each in plain]
    logprobs = [each.logprob for each in plain]
    assert [each.logprob for each in drafted] == pytest.approx(logprobs, abs=0.01)
    assert sum(each.draft_index > 0 for each in drafted) >= 3
