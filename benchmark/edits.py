"""Ask a server for small edits to functions of Python's standard library, one at a time.

The answers copy much of their prompts, as a coding agent's do. Use real weights, and a server that
has just started: it reports the tokens that a step has given since its start.
"""

import argparse
import calendar
import colorsys
import hashlib
import heapq
import inspect
import json
import shlex
import textwrap
import time
from collections.abc import Callable

from benchmark.agent_client import Client, argument_parser, open_session, post_json, report
from benchmark.conversations import Json

EDITS: list[tuple[Callable[..., object], str]] = [
    (colorsys.rgb_to_hsv, "Rename maxc to largest and minc to smallest"),
    (colorsys.hls_to_rgb, "Add a docstring"),
    (calendar.timegm, "Add type annotations"),
    (calendar.monthrange, "Raise ValueError instead of IllegalMonthError"),
    (shlex.quote, "Rename the parameter s to text"),
    (textwrap.indent, "Remove the docstring"),
    (heapq.nsmallest, "Remove the comments"),
    (inspect.cleandoc, "Rename margin to indentation"),
]
MAX_TOKENS = 256


async def ask(client: Client, function: Callable[..., object], edit: str) -> Json:
    source = inspect.getsource(function)
    prompt = f"```python\n{source}```\n\n{edit}. Answer with the whole new function."
    chat = {"model": client.model, "messages": [{"role": "user", "content": prompt}]}
    body = chat | {"temperature": 0, "max_tokens": MAX_TOKENS}
    return await post_json(client.session, "v1/chat/completions", body)


async def run(args: argparse.Namespace) -> Json:
    async with open_session(args) as session:
        client = await Client.connect(session)
        began = time.perf_counter()
        answers = [await ask(client, *edit) for edit in EDITS]
        seconds = time.perf_counter() - began
        server = (await Client.connect(session)).server
    tokens = sum(answer["usage"]["completion_tokens"] for answer in answers)
    texts = [answer["choices"][0]["message"]["content"] for answer in answers]
    return {
        "card": server.get("device_name"),
        "tokens": tokens,
        "tokens_per_second": round(tokens / seconds, 1),
        "tokens_a_step": server.get("internal_states", [{}])[0].get("avg_spec_accept_length", 1),
        "digest_of_the_answers": hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:12],
    }


def main() -> None:
    args = argument_parser("benchmark.edits", __doc__).parse_args()
    report(run(args), args.output)


if __name__ == "__main__":
    main()
