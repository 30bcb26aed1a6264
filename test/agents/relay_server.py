"""The real frontend, before a scheduler that asks the test for each answer.

Run as `python -m agents.relay_server FLAGS`. The test listens on `relay` in the model's folder.
"""

import functools
import sys
from multiprocessing.connection import Client
from pathlib import Path

from mk_frontend.flags import parse_flags
from mk_frontend.messages import Generate, Output, SchedulerStats, ServerInfo, Stopped
from mk_runtime.models.config import read_spec
from mk_runtime.startup import prepare

TOKENS_A_STEP = 3  # as with drafts


def relay(options, vocab_size, link):
    test = Client(f"{options.model_path}/relay")
    context = options.context_length
    info = ServerInfo("scripted", "cpu", "float32", vocab_size, context, context, 64, 32, 2048)
    link.ready(info, SchedulerStats)
    while True:
        for request in link.receive(0.01):
            if isinstance(request, Generate):
                test.send((request.id, list(request.prompt), request.max_new_tokens))
        while test.poll():
            request_id, (*tokens, end) = test.recv()
            for start in range(0, len(tokens), TOKENS_A_STEP):
                link.send([Output(request_id, tokens[start : start + TOKENS_A_STEP])])
            link.send([Output(request_id, [end], finish=Stopped(end))])


if __name__ == "__main__":
    from mk_frontend.server import serve

    options, settings, _ = prepare(parse_flags(sys.argv[1:]))
    vocab_size = read_spec(Path(options.model_path)).vocab_size
    serve(options, settings, functools.partial(relay, options, vocab_size))
