"""The scheduler process with a small hybrid on the megakernel: on a GPU, and emulated."""

import contextlib

import pytest
import torch

from mk_frontend.messages import Generate
from mk_frontend.options import Options
from scheduler.test_grammars import Checksum
from speculative.test_draft_model import prompt, untimed  # noqa: F401
from support.checkpoints import reference_logprobs, small_checkpoint
from support.draft_heads import with_mtp
from support.emulated_server import emulated_server
from support.scripted_link import serve

pytestmark = pytest.mark.slow

VOCABULARY = 32
"""So that a mask is one word, and a draft is often found."""
SIZES = {"hidden_size": 128, "head_dim": 64, "intermediate_size": 64, "vocab_size": VOCABULARY}
SIZES |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
SIZES |= {"num_hidden_layers": 2, "full_attention_interval": 2}


class NextTurn:
    """A round of one request, which goes on from what a grammar has been given by then."""

    def __init__(self, earlier):
        self._earlier = earlier

    def __iter__(self):
        tokens = [*self._earlier.prompt, *self._earlier.constraint.tokens, 7]
        yield Generate("warm", tokens, 3, logprobs=True)


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.nvcc])]
)
@pytest.mark.parametrize("algorithm", ["NGRAM", None], ids=["lookup", "mtp"])
@pytest.mark.usefixtures("untimed")
def test_states_survive_drafts_masks_and_parks_and_warm_the_next_turn(device, algorithm):
    """The third request joins when the first ends, which parks the masked one in mid-answer."""
    folder = with_mtp(small_checkpoint("qwen3_5_text", **SIZES))
    drafts = {"speculative_algorithm": algorithm, "speculative_num_draft_tokens": 4}
    sizes = {"max_total_tokens": 768, "max_running_requests": 2, "max_mamba_cache_size": 8}
    place = {"device": device, "dtype": "bfloat16", "decode_backend": "megakernel"}
    options = Options(str(folder), **place, **sizes, **drafts, speculative_fixed_length=True)
    two_tokens = dict.fromkeys(range(2, VOCABULARY), -50.0)
    copying = Generate("copying", prompt(58, 1, 2), 10, logit_bias=two_tokens, logprobs=True)
    masked = Generate("masked", prompt(56, 2, VOCABULARY), 14, constraint=Checksum(-1))
    joining = Generate("joining", prompt(5, 3, VOCABULARY), 4, logprobs=True)
    with emulated_server(4, [8]) if device == "cpu" else contextlib.nullcontext():
        outputs = serve(options, [[copying, masked, joining], NextTurn(masked)]).outputs

    assert sum(outputs["copying"].accepted_drafts[1:]) > 0
    assert outputs["warm"].cached_tokens == 64
    for request in copying, joining, *NextTurn(masked):
        output = outputs[request.id]
        (logits,) = reference_logprobs(folder, [[*request.prompt, *output.tokens]])
        logits[:, list(request.logit_bias)] -= 50
        rows = logits[len(request.prompt) - 1 : -1].log_softmax(1)
        found = torch.tensor([each.logprob for each in output.logprobs])
        assert (found - rows[range(len(rows)), output.tokens]).abs().max() < 0.1
