"""What bounds the work of one request, without a server."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from mk_frontend import limits
from mk_frontend.http import offload
from mk_frontend.http.request_size import RequestSize
from mk_frontend.ipc.held_outputs import TOKENS_A_MESSAGE, HeldOutputs
from mk_frontend.messages import Logprob, Output, ReachedLength


def message(prompt, most=None, top=0, start=-1):
    return SimpleNamespace(
        input_ids=range(prompt),
        sampling_params=SimpleNamespace(logit_bias=None, max_new_tokens=most),
        return_logprob=True,
        top_logprobs_num=top,
        token_ids_logprob=None,
        logprob_start_len=start,
    )


def test_logprobs_are_counted_over_all_prompts_and_answers():
    size = RequestSize(8, context=10**6)
    for _ in range(2):
        size.add(message(10, limits.MAX_LOGPROBS // 8 // 4, top=3), 4, False)
    with pytest.raises(ValueError, match="logprobs up to max_tokens"):
        size.add(message(10, 1), 1, False)


@pytest.mark.parametrize(("context", "most"), [(10**6, 2**20 // (2 * 21) - 100), (1000, 900)])
def test_an_answer_without_max_tokens_gets_its_share_of_the_logprobs(context, most):
    RequestSize(2, context).add(sent := message(100, top=20, start=0), 2, False)
    assert sent.sampling_params.max_new_tokens == most


def test_only_small_work_runs_on_the_loop_and_large_jobs_share_one_thread():
    async def threads(size):
        jobs = [offload.offload(size, threading.current_thread) for _ in range(8)]
        return set(await asyncio.gather(*jobs))

    here = threading.current_thread()
    small, medium, large = (asyncio.run(threads(size)) for size in (100, 10**4, 10**6))
    assert small == {here}
    assert here not in medium | large
    assert len(large) == 1


def test_unstreamed_outputs_are_gathered_and_none_is_lost():
    held, last = HeldOutputs(), TOKENS_A_MESSAGE + 5
    outputs = [Output("a", [n], [Logprob(-n)]) for n in range(last)]
    outputs.append(Output("a", finish=ReachedLength()))
    sent = list(filter(None, map(held.add, outputs)))
    assert [len(each.tokens) for each in sent] == [1, TOKENS_A_MESSAGE, 4]
    assert [token for each in sent for token in each.tokens] == list(range(last))
    assert [-p.logprob for each in sent for p in each.logprobs] == list(range(last))
    assert sent[-1].finish == ReachedLength()
