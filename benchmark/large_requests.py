"""Send the largest request of each limit to a server on this host, beside another client's stream.

Gives that stream's longest gap, the event loop's longest stall and the server's peak memory.
A stall is the CPU time that the HTTP process uses while one /ping waits for its answer.
Exits with 1 if a stall is over the bound, or a request gets another status than it should.
"""

import contextlib
import http.client
import itertools
import json
import re
import sys
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from benchmark.agent_client import BenchmarkError, argument_parser
from benchmark.conversations import Json
from benchmark.large_bodies import RID, Case, cases
from benchmark.soak_memory import MIB, server_processes

MOST_STALL_MS = 250
SAMPLE_SECONDS = 0.01
SETTLE_SECONDS = 0.3
TIMEOUT_SECONDS = 600
FIGURES = {
    "body_mib": "Body, MiB",
    "status": "Status",
    "gap_ms": "Longest gap, ms",
    "stall_ms": "Longest stall, ms",
    "peak_mib": "Peak memory, MiB",
}


class Server:
    """Uses blocking sockets, so that no measurement waits for another in an event loop."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self._address = urllib.parse.urlsplit(url).netloc
        self._headers = {"Content-Type": "application/json", "Authorization": f"Bearer {api_key}"}

    @contextlib.contextmanager
    def open(self, route: str, body: bytes | None = None) -> Iterator[http.client.HTTPResponse]:
        connection = http.client.HTTPConnection(self._address, timeout=TIMEOUT_SECONDS)
        with contextlib.closing(connection):
            connection.request("GET" if body is None else "POST", route, body, self._headers)
            with connection.getresponse() as response:
                yield response

    def send(self, route: str, body: bytes | None = None) -> tuple[int, bytes]:
        with self.open(route, body) as response:
            return response.status, response.read()

    def ask(self, route: str, body: Json | None = None) -> Json:
        status, answer = self.send(route, json.dumps(body).encode() if body else None)
        if status != 200:
            raise BenchmarkError(f"{route} gave HTTP {status}: {answer[:400]!r}")
        return json.loads(answer or "{}")


class Bench:
    def __init__(self, server: Server) -> None:
        self._server = server
        self.info = info = server.ask("/server_info")
        self._processes = server_processes(info["pid"])
        # The stream repeats a letter, so that each token has text, and so an event.
        letter = server.ask("/tokenize", {"prompt": "a"})["tokens"][-1]
        stream = {"model": info["served_model_name"], "prompt": "a", "stream": True}
        stream |= {"max_tokens": info["context_length"] // 4, "temperature": 0}
        stream |= {"logit_bias": {letter: 100}}
        self._stream = json.dumps(stream).encode()

    def measure(self, case: Case) -> Json:
        body, done, streaming = case.body(), threading.Event(), threading.Event()
        with ThreadPoolExecutor() as pool:
            try:
                gap = pool.submit(self._longest_gap, streaming, done)
                gap.add_done_callback(lambda _: streaming.set())
                streaming.wait()
                stall = pool.submit(_highest, self._stall, done)
                memory = pool.submit(_highest, self._memory, done)
                answer = pool.submit(self._server.send, case.route, body)
                while case.is_aborted and not answer.done():
                    time.sleep(SETTLE_SECONDS)
                    if self._server.ask("/v1/loads")["loads"][0]["num_total_tokens"] > 4096:
                        self._server.ask("/abort_request", {"rid": RID})
                status, text = answer.result()
                time.sleep(SETTLE_SECONDS)  # Freeing the request's objects is work too.
            finally:
                done.set()
        return {
            "request": case.name,
            "body_mib": round(len(body) / MIB, 1),
            "status": status,
            "error": text[:300].decode(errors="replace") if status != case.status else None,
            "gap_ms": round(1000 * gap.result()),
            "stall_ms": round(1000 * stall.result()),
            "peak_mib": round(memory.result() / MIB),
        }

    def _longest_gap(self, streaming: threading.Event, done: threading.Event) -> float:
        longest = 0.0
        while not done.is_set():
            with self._server.open("/v1/completions", self._stream) as response:
                if response.status != 200:
                    raise BenchmarkError(f"The stream was refused: {response.read()[:400]!r}")
                times = (time.perf_counter() for line in response if line.startswith(b"data: {"))
                for earlier, later in itertools.pairwise(times):
                    longest = max(longest, later - earlier)
                    streaming.set()
                    if done.is_set():
                        break
        return longest

    def _stall(self) -> float:
        def used() -> float:
            return sum(self._processes["HTTP server"].cpu_times()[:2])

        before = used()
        self._server.send("/ping")
        return used() - before

    def _memory(self) -> float:
        return sum(process.memory_info().rss for process in self._processes.values())


def _highest(sample: Callable[[], float], done: threading.Event) -> float:
    highest = sample()
    while not done.wait(SAMPLE_SECONDS):
        highest = max(highest, sample())
    return highest


def main(argv: Sequence[str]) -> None:
    parser = argument_parser("benchmark.large_requests", __doc__)
    parser.add_argument("--only", default="", help="a regex for the requests' names")
    args = parser.parse_args(argv)
    print(f"| Request | {' | '.join(FIGURES.values())} |\n|---|{'---|' * len(FIGURES)}")
    rows = []
    try:
        bench = Bench(Server(args.url, args.api_key))
        chosen = [case for case in cases(bench.info) if re.search(args.only, case.name)]
        for case in [Case("A small one", "/tokenize", lambda: {"prompt": "a"}), *chosen]:
            rows.append(row := bench.measure(case))
            figures = [f"{row[name]:,}" for name in FIGURES]
            print(f"| {' | '.join([case.name, *figures])} |", flush=True)
    except (BenchmarkError, OSError) as error:
        sys.exit(f"Error: {error}")
    if args.output:
        args.output.write_text(json.dumps(rows, indent=2) + "\n")
    wrong = [row for row in rows if row["error"] is not None or row["stall_ms"] > MOST_STALL_MS]
    if wrong:
        sys.exit("\n".join(f"FAIL: {row}" for row in wrong))


if __name__ == "__main__":
    main(sys.argv[1:])
