"""Keep a local server busy with mixed requests, aborts, disconnects and oversized requests.

Exits with 1 if a request fails, if memory grows, or if a request or a KV page is left over.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import math
import re
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

import aiohttp

from benchmark.agent_client import BenchmarkError, Client, argument_parser, open_session, positive
from benchmark.conversations import Json
from benchmark.soak_memory import MemoryLog
from benchmark.soak_requests import Job, Scale, make_job
from benchmark.soak_stresses import Stresses

REQUEST_SECONDS = 600
SETTLE_SECONDS = 60
SAMPLE_SECONDS = 0.5
PROGRESS_SECONDS = 30
MOST_FAILURES = 20
STRESS_EVERY_SECONDS = 1
FAILURES = (BenchmarkError, aiohttp.ClientError, TimeoutError, KeyError, ValueError)
# An event of /generate repeats all the tokens and logprobs so far.
LONGEST_LINE = 2**24
LAST_EVENTS = {
    "v1/messages": ("message", "message_stop"),
    "v1/responses": ("response", "response.completed", "response.incomplete"),
}


@dataclass
class Answer:
    reason: str | None
    text: str = ""
    tokens: int | None = None


def check(job: Job, events: list[Json]) -> None:
    """`events` is a whole stream, or what came instead of one. Raises BenchmarkError."""
    for event in events:
        if event.get("error") or event.get("type") in ("error", "response.failed"):
            raise BenchmarkError(f"an error came: {json.dumps(event)[:400]}")
    if job.route in LAST_EVENTS:
        last = events[-1] if events else {}
        if (kind := last.get("type") or last.get("object")) not in LAST_EVENTS[job.route]:
            raise BenchmarkError(f"it ended with {kind}")
        return
    answers = _native_answers(events) if job.route == "generate" else _openai_answers(events)
    if len(answers) != job.answers:
        raise BenchmarkError(f"{len(answers)} answers came, of {job.answers}")
    for answer in answers:
        _check_answer(job, answer)


def _check_answer(job: Job, answer: Answer) -> None:
    if answer.reason == "abort" and job.ending == "abort":
        return
    if answer.reason not in (("length",) if job.is_exact else ("length", "stop", "tool_calls")):
        raise BenchmarkError(f"it ended with {answer.reason}")
    if answer.tokens is not None:
        least = job.most_tokens if answer.reason == "length" else 1
        if not least <= answer.tokens <= job.most_tokens:
            raise BenchmarkError(f"{answer.tokens} tokens came, of {job.most_tokens}")
    if job.pattern and answer.reason == "stop" and not re.fullmatch(job.pattern, answer.text):
        raise BenchmarkError(f"{answer.text!r} breaks its grammar")


def _native_answers(events: list[Json]) -> list[Answer]:
    answers = []
    for event in {event["meta_info"]["id"]: event for event in events}.values():
        meta = event["meta_info"]
        finish = meta["finish_reason"] or {}
        if finish.get("status_code"):
            raise BenchmarkError(f"an error came: {finish}")
        for logprob, _, _ in meta.get("output_token_logprobs") or ():
            if logprob is None or not -math.inf < logprob <= 1e-3:
                raise BenchmarkError(f"a token has the logprob {logprob}")
        answers.append(Answer(finish.get("type"), event.get("text", ""), meta["completion_tokens"]))
    return answers


def _openai_answers(events: list[Json]) -> list[Answer]:
    answers: dict[int, Answer] = {}
    for choice in (choice for event in events for choice in event["choices"]):
        answer = answers.setdefault(choice["index"], Answer(None))
        answer.reason = choice["finish_reason"] or answer.reason
        answer.text += choice.get("text", "")
    return list(answers.values())


def leftovers(server: Json, flushed: bool) -> list[str]:
    """What an idle server should not hold, according to its /server_info."""
    (state,) = server["internal_states"]
    requests = {
        "the HTTP server": server["open_requests"],
        "the scheduler": state["num_running_reqs"] + state["num_waiting_reqs"],
    }
    found = [f"{count} requests are open in {where}." for where, count in requests.items() if count]
    for pool, pages in state["kv_pages"].items():
        if held := pages["all"] - pages["free"] - (0 if flushed else pages["cached"]):
            when = "free after a flush" if flushed else "free or cached"
            found.append(f"{held} pages of the {pool} pool are not {when}.")
    return found


class Soak:
    def __init__(self, client: Client, args: argparse.Namespace) -> None:
        server = client.server
        if "pid" not in server:
            raise BenchmarkError(f"{args.url} is not one server of mk_runtime.")
        if server["incremental_streaming_output"]:
            raise BenchmarkError("The soak cannot follow --incremental-streaming-output.")
        on_gpu = server["device"] == "cuda"
        self._client = client
        self._args = args
        self._scale = Scale.of(server)
        self._clients = args.clients or (server["max_running_requests"] + 8 if on_gpu else 8)
        self._memory = MemoryLog(server["pid"], args.gpu if on_gpu else None)
        self._numbers = itertools.count()
        self._counts: Counter[str] = Counter()
        self._failures: list[str] = []
        self._deadline = time.monotonic() + args.minutes * 60

    async def run(self) -> Json:
        clients = (self._work() for _ in range(self._clients))
        await asyncio.gather(self._watch(), *clients, self._stress())
        memory = self._memory.thirds()
        for name, (_, middle, last) in memory.items():
            if last - middle > self._args.growth_mib:
                self._failures.append(f"The memory of the {name} grew from {middle} to {last} MiB.")
        if not self._counts["finish"]:
            self._failures.append("No request finished.")
        pages = None
        try:
            pages = await self._check_leftovers()
        except (aiohttp.ClientError, TimeoutError) as error:
            self._failures.append(f"The server does not answer: {error!r}")
        return {
            "device": self._client.server["device_name"],
            "minutes": self._args.minutes,
            "seed": self._args.seed,
            "clients": self._clients,
            "requests": dict(sorted(self._counts.items())),
            "memory_mib_by_third": memory,
            "kv_pages": pages,
            "failures": self._failures,
        }

    @property
    def _goes_on(self) -> bool:
        return time.monotonic() < self._deadline and len(self._failures) < MOST_FAILURES

    async def _watch(self) -> None:
        shown = time.monotonic()
        while True:
            try:
                self._memory.sample()
            except BenchmarkError as error:
                self._failures.append(str(error))
                return
            if not self._goes_on:
                return
            if time.monotonic() - shown > PROGRESS_SECONDS:
                shown = time.monotonic()
                now = {name: each[-1] // 2**20 for name, each in self._memory.samples.items()}
                print(f"{self._counts['sent']} requests; MiB: {now}", file=sys.stderr)
            await asyncio.sleep(SAMPLE_SECONDS)

    async def _work(self) -> None:
        while self._goes_on:
            number = next(self._numbers)
            job = make_job(self._scale, self._client.model, self._args.seed, number)
            self._counts.update(["sent", f"/{job.route}"])
            async with self._recording_failure(f"Request {number} to /{job.route}"):
                self._counts.update([await self._do(job)])

    async def _stress(self) -> None:
        stresses = itertools.cycle(Stresses(self._client, self._scale, self._args.seed).each())
        while self._goes_on:
            stress = next(stresses)
            async with self._recording_failure(stress.__name__):
                await stress()
                self._counts.update([f"stress: {stress.__name__}"])
            await asyncio.sleep(STRESS_EVERY_SECONDS)

    @contextlib.asynccontextmanager
    async def _recording_failure(self, what: str) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(REQUEST_SECONDS):
                yield
        except FAILURES as error:
            self._failures.append(f"{what} failed: {error!r}")
            print(self._failures[-1], file=sys.stderr)

    async def _do(self, job: Job) -> str:
        """Returns how the request ended: one may finish before it is interrupted."""
        enough = asyncio.Event()
        exchange = asyncio.create_task(self._exchange(job, enough))
        exchange.add_done_callback(lambda _: enough.set())
        try:
            if job.ending != "finish":
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(enough.wait(), job.timeout)
            ending = "finish" if exchange.done() else job.ending
            if ending == "abort":
                await self._post("abort_request", {"rid": job.body["rid"]})
            if ending != "disconnect":
                check(job, await exchange)
            return ending
        finally:
            exchange.cancel()

    async def _exchange(self, job: Job, enough: asyncio.Event) -> list[Json]:
        post = self._client.session.post
        async with post(
            job.route, data=json.dumps(job.body), read_bufsize=LONGEST_LINE
        ) as response:
            if response.status != 200:
                raise BenchmarkError(f"HTTP {response.status}: {(await response.text())[:400]}")
            if not job.body["stream"]:
                whole = await response.json()
                return whole if isinstance(whole, list) else [whole]
            lines = []
            async for line in response.content:
                if line.startswith(b"data: {"):
                    lines.append(line.removeprefix(b"data: "))
                    if len(lines) == job.events:
                        enough.set()
            return [json.loads(line) for line in lines]

    async def _check_leftovers(self) -> Json:
        """A flush resets the allocator, which would hide a lost page, so look before it too."""
        deadline = time.monotonic() + SETTLE_SECONDS
        while leftovers(idle := await self._info(), False) and time.monotonic() < deadline:
            await asyncio.sleep(SAMPLE_SECONDS)
        self._failures += leftovers(idle, flushed=False)
        await self._post("flush_cache", {})
        self._failures += leftovers(flushed := await self._info(), flushed=True)
        states = {"idle": idle, "flushed": flushed}
        return {when: info["internal_states"][0]["kv_pages"] for when, info in states.items()}

    async def _info(self) -> Json:
        async with self._client.session.get("server_info", raise_for_status=True) as response:
            info: Json = await response.json()
            return info

    async def _post(self, route: str, body: Json) -> None:
        async with self._client.session.post(route, data=json.dumps(body), raise_for_status=True):
            pass


def _minutes(text: str) -> float:
    if not 0 < (minutes := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return minutes


async def _run(args: argparse.Namespace) -> Json:
    async with open_session(args) as session:
        return await Soak(await Client.connect(session), args).run()


def main(argv: Sequence[str]) -> None:
    parser = argument_parser("benchmark.soak", __doc__)
    add = parser.add_argument
    add("--minutes", type=_minutes, default=10, help="after which no request is begun")
    add("--seed", type=int, default=0, help="fixes the requests")
    add("--clients", type=positive, help="on a GPU 8 more than the largest batch, or else 8")
    add("--growth-mib", type=positive, default=64, help="allowed from the middle third to the last")
    add("--gpu", type=int, default=0, help="the server's GPU, as nvidia-smi counts")
    args = parser.parse_args(argv)
    try:
        report = asyncio.run(_run(args))
    except (BenchmarkError, aiohttp.ClientError) as error:
        sys.exit(f"Error: {error}")
    print(text := json.dumps(report, indent=2))
    if args.output:
        args.output.write_text(text + "\n")
    if report["failures"]:
        sys.exit(f"FAIL: {report['failures'][0]}")


if __name__ == "__main__":
    main(sys.argv[1:])
