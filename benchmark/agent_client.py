"""What the agent benchmarks share: their flags, and a streamed chat with the time of each event."""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import sys
import time
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

from benchmark.conversations import Conversation, Json, source_text

SAMPLE_TURNS = 10


class BenchmarkError(Exception):
    pass


async def check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise BenchmarkError(f"HTTP {response.status}: {(await response.text())[:400]}")


async def post_json(session: aiohttp.ClientSession, route: str, body: Json) -> Json:
    async with session.post(route, data=json.dumps(body)) as response:
        await check_status(response)
        return await response.json()


@dataclass
class Answer:
    """Times are those of `time.perf_counter`."""

    sent: float = 0.0
    times: list[float] = field(default_factory=list)
    """When each event that brought tokens came."""
    counts: list[int] = field(default_factory=list)
    """The tokens so far, at each of those events."""
    prompt_tokens: int = 0
    cached_tokens: int = 0

    @property
    def wait(self) -> float:
        return self.times[0] - self.sent

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.times)]

    def record(self, event: Json, now: float) -> None:
        usage = event.get("usage") or {}
        self.prompt_tokens = usage.get("prompt_tokens", self.prompt_tokens)
        details = usage.get("prompt_tokens_details") or {}
        self.cached_tokens = details.get("cached_tokens") or self.cached_tokens
        so_far = self.counts[-1] if self.counts else 0
        # A server that sends no running count is taken to send a token an event.
        count = usage.get("completion_tokens", so_far + bool(event.get("choices")))
        if count > so_far:
            self.times.append(now)
            self.counts.append(count)


class Client:
    def __init__(self, session: aiohttp.ClientSession, model: str, server: Json) -> None:
        self.session = session
        self.model = model
        self.route = "v1/chat/completions"
        self.server = server
        """The answer to /server_info, which is empty for another engine."""

    @classmethod
    async def connect(cls, session: aiohttp.ClientSession) -> "Client":
        async with session.get("v1/models", raise_for_status=True) as response:
            model = (await response.json())["data"][0]["id"]
        async with session.get("server_info") as response:
            return cls(session, model, await response.json() if response.ok else {})

    def body(self, chat: Json, tokens: int) -> str:
        """Sampled, since greedy random weights may repeat a token that has no text."""
        usage = {"include_usage": True, "continuous_usage_stats": True}
        return json.dumps(
            chat
            | {"model": self.model, "max_tokens": tokens, "ignore_eos": True}
            | {"temperature": 1.0, "top_p": 0.95, "stream": True, "stream_options": usage}
        )

    async def stream(self, body: str, answer: Answer | None = None) -> Answer:
        answer = answer or Answer()
        answer.sent = time.perf_counter()
        async with self.session.post(self.route, data=body) as response:
            await check_status(response)
            async for line in response.content:
                now = time.perf_counter()
                if line.startswith(b"data:") and b"{" in line:
                    event = json.loads(line.removeprefix(b"data:"))
                    if "error" in event:
                        raise BenchmarkError(str(event["error"]))
                    answer.record(event, now)
        if not answer.times or not answer.prompt_tokens:
            raise BenchmarkError("A stream ended without a token, or without its usage.")
        return answer


@dataclass(frozen=True)
class Writer:
    """Writes conversations whose lengths, in the server's tokens, are within a few percent."""

    characters_a_token: float
    opening_tokens: int
    """Of the tools, the first task and the template's own words."""
    call_tokens: float
    """Of a turn, beside its text."""

    @classmethod
    async def calibrate(cls, client: Client, characters: int) -> "Writer":
        """From three short requests, the last with `characters` of text."""

        async def tokens(turns: int, text: float) -> int:
            conversation = Conversation("Calibration.", random.Random(0))
            for _ in range(turns):
                conversation.add_turn(text / turns)
            return (await client.stream(client.body(conversation.as_chat(), 1))).prompt_tokens

        opening, bare = await tokens(0, 0), await tokens(SAMPLE_TURNS, 0)
        full = await tokens(SAMPLE_TURNS, characters)
        return cls(characters / (full - bare), opening, (bare - opening) / SAMPLE_TURNS)

    def text(self, tokens: int, rng: random.Random) -> str:
        return source_text(rng, tokens * self.characters_a_token)

    def question(self, tokens: int, rng: random.Random) -> Json:
        return {"messages": [{"role": "user", "content": self.text(tokens, rng)}]}

    def conversation(self, system: str, rng: random.Random) -> Conversation:
        return Conversation(system, rng)

    def add_turns(self, conversation: Conversation, tokens: float, turn_tokens: float) -> None:
        turns = round(tokens / turn_tokens)
        for _ in range(turns):
            text_tokens = max(1, tokens / turns - self.call_tokens)
            conversation.add_turn(text_tokens * self.characters_a_token)


@dataclass
class IdConversation:
    ids: list[int]
    rng: random.Random

    def as_chat(self) -> Json:
        return {"prompt": self.ids}


class IdWriter:
    """A `Writer` of random token ids, which leaves the template and the tokenizer out."""

    opening_tokens = 0

    def __init__(self, vocab_size: int) -> None:
        self._ids = ordinary_ids(vocab_size)

    def text(self, tokens: int, rng: random.Random) -> list[int]:
        return rng.choices(self._ids, k=tokens)

    def question(self, tokens: int, rng: random.Random) -> Json:
        return {"prompt": self.text(tokens, rng)}

    def conversation(self, system: list[int], rng: random.Random) -> IdConversation:
        return IdConversation(list(system), rng)

    def add_turns(self, conversation: IdConversation, tokens: int, turn_tokens: int) -> None:
        conversation.ids += self.text(tokens, conversation.rng)


def ordinary_ids(vocab_size: int) -> range:
    """Vocabularies keep their special tokens at either end."""
    return range(vocab_size // 64, vocab_size * 15 // 16)


def open_session(args: argparse.Namespace) -> aiohttp.ClientSession:
    headers = {"Content-Type": "application/json"}
    if args.api_key:
        headers["Authorization"] = f"Bearer {args.api_key}"
    return aiohttp.ClientSession(
        args.url.rstrip("/").removesuffix("/v1") + "/",
        headers=headers,
        # A kept connection may be closed by the server just as it is used again.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_read=600),
    )


def argument_parser(module: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m {module}",
        description=description,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--url", default="http://127.0.0.1:30000", help="the server")
    parser.add_argument("--api-key")
    parser.add_argument("--output", type=_output_file, help="write the results here as JSON")
    return parser


def report(measuring: Coroutine[None, None, Json], output: Path | None) -> None:
    try:
        text = json.dumps(asyncio.run(measuring))
    except (BenchmarkError, aiohttp.ClientError) as error:
        sys.exit(f"Error: {error}")
    print(text)
    if output:
        output.write_text(text + "\n")


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return number


def _output_file(text: str) -> Path:
    if (path := Path(text)).is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file in a folder that exists")
    return path


def milliseconds(seconds: Sequence[float]) -> Json | None:
    if not seconds:
        return None
    ordered = sorted(seconds)
    p99 = ordered[(len(ordered) * 99 - 1) // 100]
    figures = {"median": statistics.median(ordered), "p99": p99, "longest": ordered[-1]}
    return {name: round(figure * 1e3, 1) for name, figure in figures.items()}
