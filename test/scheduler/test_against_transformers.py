"""The scheduler process, with small real checkpoints, against transformers."""

import random

import pytest
import torch

from mk_frontend.messages import FlushCache, Generate, ReachedLength
from mk_frontend.options import Options
from support.checkpoints import reference_logprobs, small_checkpoint
from support.scripted_link import serve


def requests(name, prompts, new_tokens=70, **options):
    return [
        Generate(f"{name}{row}", prompt, new_tokens, logprobs=True, top_logprobs=3, **options)
        for row, prompt in enumerate(prompts)
    ]


def assert_close(logprobs, reference, tokens):
    found = torch.tensor([each.logprob for each in logprobs])
    torch.testing.assert_close(found, reference[range(len(tokens)), tokens], atol=1e-3, rtol=0)
    tops = torch.tensor([[value for _, value in each.top] for each in logprobs]).view(-1, 3)
    torch.testing.assert_close(tops, reference.topk(3).values, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["cohere2_moe", "llama", "qwen3_5_moe"])
def test_cold_cached_and_preempted_answers_match(family):
    folder = small_checkpoint(family)
    pick = random.Random(0)
    prompts = [pick.choices(range(512), k=length) for length in (1, 63, 128, 190, 333)]
    options = Options(str(folder), device="cpu", max_total_tokens=768, chunked_prefill_size=90)
    rounds = [
        requests("batch", prompts),
        requests("scored", prompts, prompt_logprobs_from=1),
        requests("crowded", [[5], [6], [7]], new_tokens=300),
        [FlushCache()],
        requests("cold", prompts[-1:]),
        requests("warm", prompts[-1:]),
    ]
    link = serve(options, rounds)

    assert (link.info.decode_backend, link.info.max_context) == ("eager", 768)
    assert link.flush_refusals == [None]
    assert link.outputs["crowded2"].retractions > 0
    assert (link.outputs["cold0"].cached_tokens, link.outputs["warm0"].cached_tokens) == (0, 320)

    params = [each for batch in rounds for each in batch if isinstance(each, Generate)]
    sequences = [[*each.prompt, *link.outputs[each.id].tokens] for each in params]
    for each, reference in zip(params, reference_logprobs(folder, sequences), strict=True):
        output, last = link.outputs[each.id], len(each.prompt) - 1
        assert output.finish == ReachedLength()
        assert output.tokens == reference[last:-1].argmax(1).tolist()
        assert len(output.tokens) == each.max_new_tokens
        assert_close(output.logprobs, reference[last:-1], output.tokens)
        if each.prompt_logprobs_from:
            assert_close(output.prompt_logprobs, reference[:last], each.prompt[1:])


@pytest.mark.parametrize(
    ("device", "backend"),
    [
        ("cpu", "eager"),
        pytest.param("cuda", "megakernel", marks=[pytest.mark.gpu, pytest.mark.nvcc]),
    ],
)
def test_bfloat16_answers_stay_close_through_reuse_and_preemption(device, backend):
    # Every token takes every expert, so that rounding cannot flip the routing.
    folder = small_checkpoint(
        hidden_size=256,
        head_dim=128,
        num_experts_per_tok=8,
        prefix_dense_intermediate_size=128,
        intermediate_size=64,
    )
    pick = random.Random(0)
    prompts = [pick.choices(range(512), k=length) for length in (1, 63, 190)]
    options = Options(
        str(folder),
        device=device,
        dtype="bfloat16",
        max_total_tokens=768,
        max_running_requests=3,
        chunked_prefill_size=90,
    )
    rounds = [
        requests("cold", prompts, new_tokens=250, temperature=1.0),
        requests("short", prompts[-1:], new_tokens=1),
        requests("warm", prompts[-1:]),
    ]
    link = serve(options, rounds)

    assert link.info.decode_backend == backend
    assert any(output.retractions for output in link.outputs.values())
    assert link.outputs["warm0"].cached_tokens == 128
    params = [each for batch in rounds for each in batch]
    sequences = [[*each.prompt, *link.outputs[each.id].tokens] for each in params]
    for each, reference in zip(params, reference_logprobs(folder, sequences), strict=True):
        output = link.outputs[each.id]
        expected = reference[len(each.prompt) - 1 :][range(each.max_new_tokens), output.tokens]
        error = (torch.tensor([token.logprob for token in output.logprobs]) - expected).abs()
        assert error.max() < 0.25
