"""Measure the decode rate that HTTP clients receive from any OpenAI-compatible server.

A case is BATCHxCONTEXT, such as 8x8K: that many streamed completions of distinct random prompts.
The rate is in tokens a second over the batch, timed only while all of its streams are decoding.
"""

import argparse
import asyncio
import json
import random
import sys
import time
from pathlib import Path
from typing import Any

import aiohttp

from benchmark.cases import TABLE, Case, parse_cases
from mk_runtime.errors import StartupError
from mk_runtime.models.bandwidth import BANDWIDTH, step_bytes, uniform_distinct_experts
from mk_runtime.models.config import read_spec
from mk_runtime.models.hub import model_folder
from mk_runtime.models.spec import ModelSpec

SETTLING_TOKENS = 16
# The first streams decode while the last prompts are prefilled, by at most a token for this many.
PROMPT_TOKENS_PER_STEP = 256
RECORD = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "tags": {}},
    "required": ["name", "age", "tags"],
}
ENDLESS_RECORDS = {"type": "array", "items": RECORD, "minItems": 1000}
SIMULATIONS = ["simulated_accept_length", "simulated_expert_pool"]


class BenchmarkError(Exception):
    pass


class Span:
    """Opens once every stream has settled, and closes when each has decoded `tokens` more."""

    def __init__(self, batch: int, tokens: int) -> None:
        self.counts = [0] * batch
        self.at_start: list[int] = []
        self.start = self.end = 0.0
        self.closed = False
        self._tokens = tokens

    def record(self, stream: int, count: int, now: float) -> None:
        if self.closed:
            return
        self.counts[stream], self.end = count, now
        if self.at_start:
            self.closed = min(self.gains) >= self._tokens
        elif min(self.counts) >= SETTLING_TOKENS:
            self.at_start, self.start = list(self.counts), now

    @property
    def gains(self) -> list[int]:
        return [now - then for now, then in zip(self.counts, self.at_start, strict=False)]


async def measure(
    session: aiohttp.ClientSession, request: dict[str, Any], ids: range, case: Case, steps: int
) -> dict[str, Any]:
    span = Span(len(case.contexts), steps)
    head_start = (sum(case.contexts) - min(case.contexts)) // PROMPT_TOKENS_PER_STEP
    max_tokens = 2 * SETTLING_TOKENS + head_start + steps
    first_tokens: list[float] = []
    characters = 0

    async def stream(index: int, body: str) -> None:
        nonlocal characters
        count = 0
        async with session.post("v1/completions", data=body) as response:
            if response.status != 200:
                raise BenchmarkError(f"HTTP {response.status}: {(await response.text())[:400]}")
            async for line in response.content:
                now = time.perf_counter()
                if not line.startswith(b"data:") or b"{" not in line:
                    continue
                event = json.loads(line[len(b"data:") :])
                if "error" in event:
                    raise BenchmarkError(str(event["error"]))
                if not event.get("choices"):
                    continue
                if not count:
                    first_tokens.append(now - sent)
                # A server that sends no running count is taken to send a token an event.
                count = (event.get("usage") or {}).get("completion_tokens", count + 1)
                characters += len(event["choices"][0]["text"])
                span.record(index, count, now)
                if span.closed:
                    return

    bodies = [
        json.dumps(request | {"max_tokens": max_tokens, "prompt": prompt})
        for prompt in (random.choices(ids, k=context) for context in case.contexts)
    ]
    sent = time.perf_counter()
    tasks = [asyncio.create_task(stream(index, body)) for index, body in enumerate(bodies)]
    # The batch is no longer whole once one stream ends, so hang up on the others.
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    span.closed = True
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    done.pop().result()

    if min(span.gains, default=0) < steps / 2:
        raise BenchmarkError(f"The server did not decode all {len(tasks)} streams together.")
    middles = [(then + now) // 2 for then, now in zip(span.at_start, span.counts, strict=True)]
    return {
        "tokens_per_second": round(sum(span.gains) / (span.end - span.start), 1),
        "tokens_timed": sum(span.gains),
        "characters_received": characters,
        "mean_contexts": list(map(sum, zip(case.contexts, middles, strict=True))),
        "first_token_ms": round(min(first_tokens) * 1e3, 1),
    }


def against_the_limit(
    spec: ModelSpec, row: dict[str, Any], experts_seen: float | None, kv_bytes: int
) -> dict[str, Any]:
    """For a server that does not report its routing, the limit is that of uniform routing."""
    contexts = row["mean_contexts"]
    uniform = uniform_distinct_experts(spec, len(contexts))
    limit = (
        len(contexts) * BANDWIDTH / step_bytes(spec, contexts, experts_seen or uniform, kv_bytes)
    )
    return {
        "distinct_experts": experts_seen and round(experts_seen, 1),
        "distinct_experts_if_uniform": round(uniform, 1),
        "limit_tokens_per_second": round(limit, 1),
        "share_of_limit": round(row["tokens_per_second"] / limit, 3),
    }


def distinct_experts(before: dict[str, Any], after: dict[str, Any], batch: int) -> float | None:
    """The mean a layer, over the steps of this batch size between two `/server_info` answers."""

    def total(info: dict[str, Any], name: str) -> int:
        state = (info.get("internal_states") or [{}])[0]
        return state.get("expert_usage", {}).get(str(batch), {}).get(name, 0)

    layers, experts = (total(after, name) - total(before, name) for name in ("layers", "experts"))
    return experts / layers if layers else None


async def server_info(session: aiohttp.ClientSession) -> dict[str, Any]:
    async with session.get("server_info") as response:
        return await response.json() if response.ok else {}


async def run(args: argparse.Namespace) -> dict[str, Any]:
    headers = {"Content-Type": "application/json"}
    if args.api_key:
        headers["Authorization"] = f"Bearer {args.api_key}"
    async with aiohttp.ClientSession(
        args.url.rstrip("/").removesuffix("/v1") + "/",
        headers=headers,
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_read=600),
    ) as session:
        async with session.get("v1/models", raise_for_status=True) as response:
            model = (await response.json())["data"][0]["id"]
        server = await server_info(session)
        path = args.model_path or server.get("model_path") or model
        spec = read_spec(model_folder(path, weights=False), server.get("quantization") == "fp8")
        kv_bytes = 1 if server.get("kv_cache_dtype") == "fp8_e4m3" else 2
        request = {
            "model": model,
            "temperature": args.temperature,
            "top_p": args.top_p,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        if args.json:
            request["json_schema"] = json.dumps(ENDLESS_RECORDS)
        # Vocabularies keep their special tokens at either end.
        ids = range(spec.vocab_size // 64, spec.vocab_size * 15 // 16)

        rows = []
        for case in args.cases:
            row: dict[str, Any] = {"case": case.name, "batch": len(case.contexts)}
            row |= {name: server[name] for name in SIMULATIONS if server.get(name)}
            try:
                before = await server_info(session)
                row |= await measure(session, request, ids, case, args.steps)
                seen = distinct_experts(before, await server_info(session), row["batch"])
                row |= against_the_limit(spec, row, seen, kv_bytes)
            except (BenchmarkError, aiohttp.ClientError) as error:
                row["error"] = str(error)
            print(json.dumps({k: v for k, v in row.items() if k != "mean_contexts"}), flush=True)
            rows.append(row)
    return {
        "model": model,
        "card": server.get("device_name") or args.card,
        "decode_backend": server.get("decode_backend"),
        "load_format": server.get("load_format"),
        "temperature": args.temperature,
        "top_p": args.top_p,
        "json": args.json,
        "rows": rows,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.http_decode", description=__doc__)
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:30000")
    add("--api-key")
    add("--cases", type=parse_cases, default=TABLE, help=f"default: {TABLE}")
    add("--steps", type=int, default=256, help="tokens to time in each stream (default: 256)")
    add("--temperature", type=float, default=0.0)
    add("--top-p", type=float, default=1.0)
    add("--json", action="store_true", help="hold the output to a JSON schema")
    add("--model-path", help="where the model's config.json is (default: ask the server)")
    add("--card", help="the GPU's name, for a server that does not report it")
    add("--output", type=Path, help="write the results here as JSON")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be positive")
    if args.output and not args.output.parent.is_dir():
        parser.error(f"--output: {args.output.parent} is not a folder")
    try:
        results = asyncio.run(run(args))
    except (StartupError, aiohttp.ClientError) as error:
        sys.exit(f"Error: {error}")
    if args.output:
        args.output.write_text(json.dumps(results, indent=1) + "\n")
    sys.exit(any("error" in row for row in results["rows"]))


if __name__ == "__main__":
    main()
