"""The real frontend, before a scheduler that asks another process for each answer.

Run as `python -m benchmark.relay_server FLAGS`, with a `multiprocessing` listener on `relay` in the
model's folder. The listener receives each request with the `time.monotonic` of its arrival, and
sends back the request's id and the answer's tokens.
"""

import functools
import sys
import time
from dataclasses import replace
from multiprocessing.connection import Client
from pathlib import Path

from mk_frontend.flags import parse_flags
from mk_frontend.messages import Generate, Link, Output, SchedulerStats, ServerInfo, Stopped
from mk_frontend.options import Options
from mk_runtime.models.config import read_spec
from mk_runtime.startup import prepare

TOKENS_A_STEP = 3  # as with drafts
DEFAULT_CONTEXT = 200_000


def relay(options: Options, vocab_size: int, link: Link) -> None:
    listener = Client(f"{options.model_path}/relay")
    context = options.context_length or DEFAULT_CONTEXT
    info = ServerInfo("scripted", "cpu", "float32", vocab_size, context, context, 64, 32, 2048)
    link.ready(info, SchedulerStats)
    while True:
        for request in link.receive(0.01):
            if isinstance(request, Generate):
                # A grammar cannot be pickled, and scripted answers do not follow it anyway.
                listener.send((replace(request, constraint=None), time.monotonic()))
        while listener.poll():
            request_id, (*tokens, end) = listener.recv()
            for start in range(0, len(tokens), TOKENS_A_STEP):
                link.send([Output(request_id, tokens[start : start + TOKENS_A_STEP])])
            link.send([Output(request_id, [end], finish=Stopped(end))])


if __name__ == "__main__":
    from mk_frontend.server import serve

    options, settings, _ = prepare(parse_flags(sys.argv[1:]))
    vocab_size = read_spec(Path(options.model_path)).vocab_size
    serve(options, settings, functools.partial(relay, options, vocab_size))
