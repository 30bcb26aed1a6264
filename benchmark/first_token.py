"""Measure the time to the first token that a client of an idle server sees, from token ids.

A case is NEW or NEW+CACHED, such as 850+120000: that many fresh random tokens after a prefix that
the server has already seen. The clock runs from sending a body that is already encoded to reading
the answer to `max_new_tokens: 1`, over an open connection to `/generate`.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from benchmark.agent_client import BenchmarkError, ordinary_ids, positive

TABLE = "200+8000,850+120000,1K,8K,32K,128K"
# A case is repeated until it has taken this long, or `--repeats` times.
CASE_SECONDS = 2.0
# The cache keeps whole pages, so it may miss the end of a prefix.
PAGE_TOKENS = 64


@dataclass(frozen=True)
class Case:
    name: str
    new: int
    cached: int = 0


def parse_cases(text: str) -> list[Case]:
    cases = []
    for name in map(str.strip, text.split(",")):
        if not re.fullmatch(r"[1-9]\d*k?(\+[1-9]\d*k?)?", name.lower()):
            raise argparse.ArgumentTypeError(f"{name!r} is not NEW or NEW+CACHED, such as 200+8K")
        parts = name.lower().split("+")
        counts = (int(part[:-1]) * 1024 if part.endswith("k") else int(part) for part in parts)
        cases.append(Case(name, *counts))
    return cases


async def first_token(
    session: aiohttp.ClientSession, prompt: list[int], sampling: dict[str, Any]
) -> tuple[float, dict[str, Any]]:
    """The seconds that it took, and the answer's `meta_info`."""
    body = json.dumps({"input_ids": prompt, "sampling_params": sampling}).encode()
    sent = time.perf_counter()
    async with session.post("generate", data=body) as response:
        answer = await response.text()
    seconds = time.perf_counter() - sent
    if response.status != 200:
        raise BenchmarkError(f"HTTP {response.status}: {answer[:400]}")
    return seconds, json.loads(answer)["meta_info"]


async def measure(
    session: aiohttp.ClientSession,
    sampling: dict[str, Any],
    ids: range,
    case: Case,
    args: argparse.Namespace,
) -> dict[str, Any]:
    prefixes = [random.choices(ids, k=case.cached) for _ in range(args.prefixes)]
    for prefix in filter(None, prefixes):
        await first_token(session, prefix, sampling)
    times: list[float] = []
    restored = []
    while len(times) < args.repeats and sum(times) < CASE_SECONDS:
        prompt = prefixes[len(times) % len(prefixes)] + random.choices(ids, k=case.new)
        seconds, meta = await first_token(session, prompt, sampling)
        if abs((cached := meta["cached_tokens"]) - case.cached) >= PAGE_TOKENS:
            raise BenchmarkError(f"The server had {cached} tokens cached, not {case.cached}.")
        times.append(seconds)
        restored.append((meta.get("cached_tokens_details") or {}).get("host", 0))
    return {
        "median_ms": round(statistics.median(times) * 1e3, 1),
        "each_ms": [round(seconds * 1e3, 1) for seconds in times],
        "tokens_from_host": min(restored),
    }


async def run(args: argparse.Namespace) -> dict[str, Any]:
    headers = {"Content-Type": "application/json"}
    if args.api_key:
        headers["Authorization"] = f"Bearer {args.api_key}"
    async with aiohttp.ClientSession(
        args.url.rstrip("/").removesuffix("/v1") + "/",
        headers=headers,
        timeout=aiohttp.ClientTimeout(sock_read=600),
    ) as session:
        async with session.get("server_info", raise_for_status=True) as response:
            server = await response.json()
        if "vocab_size" not in server:
            raise BenchmarkError("The server's /server_info gives no vocab_size.")
        ids = ordinary_ids(server["vocab_size"])
        sampling = {"max_new_tokens": 1, "temperature": args.temperature, "top_p": args.top_p}

        rows = []
        for case in args.cases:
            row: dict[str, Any] = {"case": case.name, "new": case.new, "cached": case.cached}
            try:
                row |= await measure(session, sampling, ids, case, args)
            except (BenchmarkError, aiohttp.ClientError) as error:
                row["error"] = str(error)
            print(json.dumps(row), flush=True)
            rows.append(row)
    return {
        "model": server.get("model_path"),
        "card": server.get("device_name"),
        "load_format": server.get("load_format"),
        "temperature": args.temperature,
        "top_p": args.top_p,
        "rows": rows,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.first_token", description=__doc__)
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:30000")
    add("--api-key")
    add("--cases", type=parse_cases, default=TABLE, help=f"default: {TABLE}")
    add(
        "--repeats",
        type=positive,
        default=7,
        help="the most requests to time in a case (default: 7)",
    )
    add("--prefixes", type=positive, default=1, help="to take in turn, so that they leave the GPU")
    add("--temperature", type=float, default=0.0)
    add("--top-p", type=float, default=1.0)
    add("--output", type=Path, help="write the results here as JSON")
    args = parser.parse_args()
    if args.output and not args.output.parent.is_dir():
        parser.error(f"--output: {args.output.parent} is not a folder")
    try:
        results = asyncio.run(run(args))
    except (BenchmarkError, aiohttp.ClientError) as error:
        sys.exit(f"Error: {error}")
    if args.output:
        args.output.write_text(json.dumps(results, indent=1) + "\n")
    sys.exit(any("error" in row for row in results["rows"]))


if __name__ == "__main__":
    main()
