"""Time a long chat's way from the client to the scheduler, on each chat route.

It starts the real frontend before a scheduler that only reports what it receives, so it needs no
GPU and no weights. It fails unless the ids are those that transformers gives from scratch.
"""

import argparse
import contextlib
import http.client
import json
import random
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, Listener, wait
from pathlib import Path
from typing import Any

import psutil
from transformers import AutoTokenizer

from benchmark import stand_in
from benchmark.agent_client import BenchmarkError, positive
from benchmark.conversations import Conversation, Json

ROUTES = {
    "/v1/chat/completions": Conversation.as_chat,
    "/v1/responses": Conversation.as_responses,
    "/v1/messages": Conversation.as_messages,
}
SAMPLE_TURNS, SAMPLE_CHARACTERS = 40, 500


@dataclass
class Frontend:
    port: int
    process: psutil.Process
    scheduler: Connection
    end_token: int

    def ask(self, route: str, chat: Json) -> tuple[list[int], float]:
        """The prompt's ids, and the milliseconds until the scheduler had them."""
        body = json.dumps(chat | {"model": "any", "max_tokens": 16})
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as client:
            sent = time.monotonic()
            client.request("POST", route, body, {"Content-Type": "application/json"})
            if self.scheduler not in wait([self.scheduler, client.sock]):
                raise BenchmarkError(f"{route} answered: {client.getresponse().read(400)!r}")
            request, arrived = self.scheduler.recv()
            self.scheduler.send((request.id, [self.end_token]))
            client.getresponse().read()
        return list(request.prompt), (arrived - sent) * 1e3

    def cpu_milliseconds(self) -> float:
        times = self.process.cpu_times()
        return (times.user + times.system) * 1e3


@contextlib.contextmanager
def serving(folder: Path, context: int, end_token: int) -> Iterator[Frontend]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [sys.executable, "-m", "benchmark.relay_server", f"--model-path={folder}"]
    command += [f"--port={port}", f"--context-length={context}", "--device=cpu"]
    command += ["--load-format=dummy", "--skip-server-warmup"]
    log = folder / "log"
    with Listener(str(folder / "relay")) as listener, log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output)
        try:
            while "Ready at" not in log.read_text():
                if server.poll() is not None:
                    raise BenchmarkError(f"The server did not start:\n{log.read_text()[-2000:]}")
                time.sleep(0.1)
            with listener.accept() as scheduler:
                yield Frontend(port, psutil.Process(server.pid), scheduler, end_token)
        finally:
            server.terminate()
            server.wait()


def ids_from_scratch(tokenizer: Any, conversation: Conversation) -> list[int]:
    chat = conversation.as_chat()
    for message in chat["messages"]:
        message.setdefault("content", "")
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    encoded = tokenizer.apply_chat_template(
        chat["messages"], chat["tools"], add_generation_prompt=True
    )
    return encoded["input_ids"]


def conversation_of(turns: int, characters: float, seed: str) -> Conversation:
    conversation = Conversation("You are a coding agent.", random.Random(seed))
    for _ in range(turns):
        conversation.add_turn(characters)
    return conversation


def characters_a_turn(tokenizer: Any, turns: int, tokens: int) -> float:
    """So that a conversation of `turns` comes to `tokens`."""
    opening, bare, full = (
        len(ids_from_scratch(tokenizer, conversation_of(*size, seed="sample")))
        for size in [(0, 0), (SAMPLE_TURNS, 0), (SAMPLE_TURNS, SAMPLE_CHARACTERS)]
    )
    for_text = (tokens - opening) * SAMPLE_TURNS / turns - (bare - opening)
    return max(0, SAMPLE_CHARACTERS * for_text / (full - bare))


def measure(
    frontend: Frontend, tokenizer: Any, route: str, turns: int, args: argparse.Namespace
) -> Json:
    characters = characters_a_turn(tokenizer, turns, args.tokens)
    conversation = conversation_of(turns, characters, seed=f"{route} {turns}")
    ids, cold = frontend.ask(route, ROUTES[route](conversation))
    tokens, warm, cpu_before = len(ids), [], frontend.cpu_milliseconds()
    for _ in range(args.repeats):
        conversation.add_turn(characters)
        ids, taken = frontend.ask(route, ROUTES[route](conversation))
        warm.append(taken)
    cpu = (frontend.cpu_milliseconds() - cpu_before) / args.repeats
    if ids != ids_from_scratch(tokenizer, conversation):
        raise BenchmarkError(f"The ids of {route} differ from those of transformers.")
    figures = {"cold_ms": cold, "warm_ms": statistics.median(warm), "longest_warm_ms": max(warm)}
    rounded = {name: round(ms, 1) for name, ms in (figures | {"warm_cpu_ms": cpu}).items()}
    return {"route": route, "turns": turns, "tokens": tokens} | rounded


def write_model(folder: Path, args: argparse.Namespace) -> None:
    if args.model_path is None:
        stand_in.write_model(folder)
    else:
        for file in args.model_path.iterdir():
            if file.suffix in (".json", ".txt", ".jinja"):
                shutil.copyfile(file, folder / file.name)
    if args.chat_template:
        shutil.copyfile(args.chat_template, folder / "chat_template.jinja")


def run(folder: Path, args: argparse.Namespace) -> list[Json]:
    write_model(folder, args)
    tokenizer, rows = AutoTokenizer.from_pretrained(folder), []
    with serving(folder, 2 * args.tokens, tokenizer.eos_token_id) as frontend:
        for turns in args.turns:
            for route in ROUTES:
                rows.append(measure(frontend, tokenizer, route, turns, args))
                print(json.dumps(rows[-1]), flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmark.tokenise",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--model-path", type=Path, help="a model's folder, instead of North's stand-in")
    add("--chat-template", type=Path, help="a Jinja file, instead of the model's")
    add("--tokens", type=positive, default=120_000, help="of the chat")
    add("--turns", type=positive, nargs="+", default=[400], help="nine in ten call a tool")
    add("--repeats", type=positive, default=21, help="warm turns to time")
    add("--output", type=Path, help="write the results here as JSON")
    args = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as folder:
            rows = run(Path(folder), args)
        if args.output:
            args.output.write_text(json.dumps(rows, indent=1) + "\n")
    except (BenchmarkError, OSError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
