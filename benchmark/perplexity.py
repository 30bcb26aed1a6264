"""Measure a server's perplexity on the prose and the source of Python's standard library.

Run it against two servers of one model, such as BF16 and FP8, with the same Python.
"""

import argparse
import inspect
import math
import statistics
from pydoc_data.topics import topics

import aiohttp

from benchmark.agent_client import argument_parser, open_session, positive, post_json, report

PIECE_CHARACTERS = 4000


def pieces(text: str, count: int) -> list[str]:
    step = (len(text) - PIECE_CHARACTERS) // count
    return [text[start : start + PIECE_CHARACTERS] for start in range(0, step * count, step)]


async def logprobs(session: aiohttp.ClientSession, text: str) -> list[float]:
    body = {"text": text, "return_logprob": True, "logprob_start_len": 0}
    body["sampling_params"] = {"max_new_tokens": 0}
    scored = (await post_json(session, "generate", body))["meta_info"]["input_token_logprobs"]
    return [logprob for logprob, _, _ in scored[1:]]


async def run(args: argparse.Namespace) -> dict[str, dict[str, float]]:
    texts = {
        "prose": "".join(dict.fromkeys(topics.values())),
        "source": "".join(map(inspect.getsource, (argparse, inspect, statistics))),
    }
    results = {}
    async with open_session(args) as session:
        for name, text in texts.items():
            scored = [await logprobs(session, piece) for piece in pieces(text, args.pieces)]
            every = [logprob for piece in scored for logprob in piece]
            perplexity = round(math.exp(-statistics.fmean(every)), 3)
            results[name] = {"tokens": len(every), "perplexity": perplexity}
    return results


def main() -> None:
    parser = argument_parser("benchmark.perplexity", __doc__)
    parser.add_argument("--pieces", type=positive, default=16, help="of each text (default: 16)")
    args = parser.parse_args()
    report(run(args), args.output)


if __name__ == "__main__":
    main()
