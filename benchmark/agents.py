"""Replay coding agents' conversations against any OpenAI-compatible server.

A case such as 4x120K is four agents at once, each with that much history and the same system
prompt. The history holds scripted replies, not the model's, so each turn leaves the cache at the
end of the prompt before it, as when a client drops the reasoning. Before the cases, a cold prompt
is prefilled beside a running stream and short requests. A case may have more agents than the
server has room for.
"""

import argparse
import asyncio
import bisect
import json
import math
import random
import statistics
import sys
import time
from dataclasses import dataclass
from typing import Any

import aiohttp

from benchmark.agent_client import (
    Answer,
    BenchmarkError,
    Client,
    IdWriter,
    Writer,
    argument_parser,
    milliseconds,
    open_session,
    positive,
)
from benchmark.cases import Case, parse_cases
from benchmark.conversations import Json

UNDISTURBED_TOKENS = 64
# At first the server only tokenises the cold prompt, which would flatter decoding's share.
SKIPPED_PART_OF_PREFILL = 0.2
# Two thirds of the real pauses lie within a factor of two of their median.
REAL_PAUSE_SECONDS, REAL_PAUSE_SPREAD = 10.0, math.log(2)


@dataclass
class Agent:
    conversation: Any
    """Of the kind that the writer makes."""
    tokens: int
    """In its last prompt."""
    rng: random.Random


class Replay:
    """Agents go on from one case to the next, so a longer case prefills only what it adds."""

    def __init__(self, client: Client, writer: Writer | IdWriter, args: argparse.Namespace) -> None:
        self._client, self._writer, self._args = client, writer, args
        self._rng = random.Random(args.seed)
        self._system: Any = writer.text(args.system_tokens, self._rng)
        self._agents: list[Agent] = []

    async def measure(self, case: Case) -> Json:
        agents, opened = [], []
        for index, context in enumerate(case.contexts):
            if index == len(self._agents):
                self._agents.append(self._new_agent(self._system))
            elif self._agents[index].tokens > context * 1.1:
                self._agents[index] = self._new_agent(self._system)
            agents.append(self._agents[index])
            opened.append(await self._client.stream(self._grow(agents[-1], context)))
            agents[-1].tokens = opened[-1].prompt_tokens
            agents[-1].rng.seed()  # So a run with the same seed finds only the histories cached.

        start = time.perf_counter()
        if self._args.serial:
            turns = [await self._turn(agent) for _ in range(self._args.turns) for agent in agents]
        else:
            turns = [turn for own in await asyncio.gather(*map(self._work, agents)) for turn in own]
        summary = summarise(turns, time.perf_counter() - start)
        return summary | {"cached_when_opened": [answer.cached_tokens for answer in opened]}

    async def beside_a_cold_prompt(self) -> Json:
        client, args = self._client, self._args
        unrelated = self._new_agent(self._writer.text(args.system_tokens, self._rng))
        cold_body = self._grow(unrelated, args.cold_tokens)
        running, short = Answer(), []
        stream = asyncio.create_task(client.stream(self._short(args.stream_tokens), running))
        try:
            while len(running.times) < UNDISTURBED_TOKENS and not stream.done():
                await asyncio.sleep(0.01)
            cold = asyncio.create_task(client.stream(cold_body))
            while not (await asyncio.wait([cold], timeout=args.short_every))[0]:
                short.append(await client.stream(self._short(1)))
            cold.result()
            # The gap that holds the last chunk ends with the stream's next token.
            while not stream.done() and running.times[-1] <= cold.result().times[0]:
                await asyncio.sleep(0.01)
            if stream.done():
                stream.result()
                raise BenchmarkError("The stream ended before the prefill. Raise --stream-tokens.")
        finally:
            stream.cancel()
            await asyncio.gather(stream, return_exceptions=True)
        return disturbance(running, cold.result(), short)

    def _new_agent(self, system: Any) -> Agent:
        rng = random.Random(self._rng.random())
        tokens = self._writer.opening_tokens + self._args.system_tokens
        return Agent(self._writer.conversation(system, rng), tokens, rng)

    def _grow(self, agent: Agent, context: int) -> str:
        """The request that prefills the agent's history, once that is `context` long."""
        self._writer.add_turns(agent.conversation, context - agent.tokens, self._args.new_tokens)
        return self._client.body(agent.conversation.as_chat(), 1)

    def _short(self, tokens: int) -> str:
        return self._client.body(self._writer.question(50, self._rng), tokens)

    async def _work(self, agent: Agent) -> list[tuple[int, Answer]]:
        return [await self._turn(agent) for _ in range(self._args.turns)]

    async def _turn(self, agent: Agent) -> tuple[int, Answer]:
        """The answer, with the length of the prompt before it."""
        args, before = self._args, agent.tokens
        self._writer.add_turns(agent.conversation, args.new_tokens, args.new_tokens)
        body = self._client.body(agent.conversation.as_chat(), args.output_tokens)
        await asyncio.sleep(pause(agent.rng, args.tool_seconds, args.real_pauses))
        answer = await self._client.stream(body)
        agent.tokens = answer.prompt_tokens
        return before, answer


def pause(rng: random.Random, mean: float, is_real: bool) -> float:
    if is_real:
        return rng.lognormvariate(math.log(REAL_PAUSE_SECONDS), REAL_PAUSE_SPREAD)
    return rng.uniform(0, 2 * mean)


def summarise(turns: list[tuple[int, Answer]], seconds: float) -> Json:
    answers = [answer for _, answer in turns]
    prompt = sum(answer.prompt_tokens for answer in answers)
    cached = sum(answer.cached_tokens for answer in answers)
    output = sum(answer.counts[-1] for answer in answers)
    return {
        "turns": len(turns),
        "mean_prompt_tokens": round(prompt / len(turns)),
        "mean_new_tokens": round((prompt - cached) / len(turns)),
        "cached_share": round(cached / prompt, 4),
        # A cache of pages loses part of one, and a turn may diverge within the page before.
        "warm_turns": sum(answer.cached_tokens > max(0, before - 128) for before, answer in turns),
        "first_token_ms": milliseconds([answer.wait for answer in answers]),
        "gap_ms": milliseconds([gap for answer in answers for gap in answer.gaps]),
        "tokens_an_event": round(output / sum(len(answer.times) for answer in answers), 2),
        "output_tokens_per_second": round(output / seconds, 1),
        "seconds": round(seconds, 2),
    }


def disturbance(running: Answer, cold: Answer, short: list[Answer]) -> Json:
    """Decoding's share is the stream's rate during the prefill, over its rate before."""
    times, counts, end = running.times, running.counts, cold.times[0]
    before, after = bisect.bisect(times, cold.sent), bisect.bisect(times, end)
    step = statistics.median(
        (times[event] - times[event - 1]) / (counts[event] - counts[event - 1])
        for event in range(1, before)
    )
    start = cold.sent + SKIPPED_PART_OF_PREFILL * cold.wait
    tokens = counts[after - 1] - counts[bisect.bisect(times, start) - 1]
    return {
        "prompt_tokens": cold.prompt_tokens,
        "cached_tokens": cold.cached_tokens,
        "first_token_ms": round(cold.wait * 1e3, 1),
        "undisturbed_gap_ms": round(step * 1e3, 2),
        "gap_ms": milliseconds(running.gaps[before - 1 : after]),
        "decode_share": round(tokens * step / (end - start), 3),
        "short_requests": len(short),
        "short_requests_answered_first": sum(answer.times[0] < end for answer in short),
        "short_request_ms": milliseconds([answer.wait for answer in short]),
    }


async def run(args: argparse.Namespace) -> bool:
    """Whether all went well. The file is written after each part, so a time-out loses little."""
    async with open_session(args) as session:
        client = await Client.connect(session)
        writer: Writer | IdWriter
        if args.token_ids:
            client.route = "v1/completions"
            writer = IdWriter(client.server.get("vocab_size", 32_000))
        else:
            writer = await Writer.calibrate(client, min(max(args.cases[0].contexts), 16_000))
        replay = Replay(client, writer, args)
        rows: list[Json] = []
        results = {
            "model": client.model,
            "card": client.server.get("device_name"),
            "decode_backend": client.server.get("decode_backend"),
            "load_format": client.server.get("load_format"),
            "quantization": client.server.get("quantization"),
            "kv_cache_dtype": client.server.get("kv_cache_dtype"),
            "settings": {k: v for k, v in vars(args).items() if isinstance(v, int | float)},
            "rows": rows,
        }
        for case in ([None] if args.cold_tokens else []) + args.cases:
            row = {"case": case.name if case else "cold prompt"}
            try:
                row |= await (replay.measure(case) if case else replay.beside_a_cold_prompt())
            except (BenchmarkError, aiohttp.ClientError) as error:
                row["error"] = str(error)
            rows.append(row)
            print(json.dumps(row), flush=True)
            if args.output:
                args.output.write_text(json.dumps(results, indent=1) + "\n")
    return not any("error" in row for row in rows)


def main() -> None:
    parser = argument_parser("benchmark.agents", __doc__)
    add = parser.add_argument
    add("--cases", type=parse_cases, default="8x32K,4x120K,1x120K", help="AGENTSxHISTORY, ...")
    add("--turns", type=positive, default=3, help="timed turns of each agent in a case")
    add("--system-tokens", type=positive, default=12_000, help="shared, beside 20 tools")
    add("--new-tokens", type=positive, default=850, help="that a turn adds to the prompt")
    add("--output-tokens", type=positive, default=200, help="of each answer")
    add("--tool-seconds", type=float, default=0.15, help="the mean pause before a turn")
    add(
        "--real-pauses",
        action="store_true",
        help="log-normal, with a median of 10 s, in their place",
    )
    add("--serial", action="store_true", help="one turn at a time, so that the server is idle")
    add("--token-ids", action="store_true", help="send random ids to /v1/completions, not chats")
    add("--cold-tokens", type=int, default=131_072, help="of the cold prompt; 0 leaves it out")
    add("--stream-tokens", type=positive, default=8000, help="the most of the stream beside it")
    add("--short-every", type=float, default=1.0, help="seconds between short requests beside it")
    add("--seed", type=int, default=random.randrange(2**32), help="of the histories; new each run")
    args = parser.parse_args()
    if args.stream_tokens <= UNDISTURBED_TOKENS:
        parser.error(f"--stream-tokens must be above {UNDISTURBED_TOKENS}")
    try:
        sys.exit(not asyncio.run(run(args)))
    except (BenchmarkError, aiohttp.ClientError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
