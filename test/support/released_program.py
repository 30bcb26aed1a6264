"""Runs the forward pass and samples from it, as a program written for release 0.1.0 does.

This file must keep running as it is: when it breaks, change the code that it imports.
"""

from pathlib import Path

import torch

from mk_runtime.cache.pools import PAGE_TOKENS, ByPool, KvPools
from mk_runtime.decode.interface import Sampling
from mk_runtime.forward.model import Chunk, Forward, activation_bytes
from mk_runtime.forward.sampling import most_likely, sample
from mk_runtime.models.checkpoint import load_weights
from mk_runtime.models.config import read_spec
from mk_runtime.models.dummy import dummy_weights


def generate(folder, prompt, new_tokens, dummy=False):
    dtype, device = torch.float32, torch.device("cpu")
    spec = read_spec(Path(folder), fp8=False)
    if dummy:
        weights = dummy_weights(spec, dtype, device)
    else:
        weights = load_weights(Path(folder), spec, dtype, device)
    assert activation_bytes(spec, dtype, device, len(prompt)) > 0
    table = list(range(1, (len(prompt) + new_tokens) // PAGE_TOKENS + 2))
    pools = KvPools.allocate(spec, ByPool(len(table) + 1, len(table) + 1), dtype, device)
    forward = Forward(spec, weights, pools, plain=False)
    forward.warm_up()

    tokens, start = list(prompt), 0
    for _ in range(new_tokens):
        chunk = Chunk(tokens[start:], start, ByPool(full=table, sliding=table), only_last=True)
        logits = forward.logits(forward.hidden([chunk]))
        assert torch.equal(logits, forward.all_logits([chunk]))
        (drawn,) = sample(logits, [Sampling(temperature=0.0, top_logprobs=2)], [len(tokens)])
        assert drawn.top[0] == (drawn.token, drawn.logprob)
        assert [drawn.top] == most_likely(logits.log_softmax(1), [2])
        start = len(tokens)
        tokens.append(drawn.token)
    return tokens[len(prompt) :]
