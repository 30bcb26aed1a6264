"""Odd and oversized requests on every route, beside a stream that must not notice."""

import asyncio
import contextlib
import json
import os
import random
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import psutil
import pytest
import requests
from tokenizers import Tokenizer

from mk_frontend import limits
from mk_frontend.http.routes import is_served
from support.faulty_server import faulty_server
from support.odd_requests import VALID, declared_fields, odd_request
from support.servers import TIMEOUT, alive, run, wait_until

TINY = {
    "num_hidden_layers": 2,
    "layer_types": ["full_attention", "sliding_attention"],
    "hidden_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "intermediate_size": 16,
    "prefix_dense_intermediate_size": 16,
    "num_experts": 8,
}
RUNNING, QUEUED = 8, 4
ENDLESS = {"max_new_tokens": 60_000, "ignore_eos": True, "temperature": 0}
TOOL = {"name": "run", "input_schema": {"type": "object"}}
TOP = {"return_logprob": True, "top_logprobs_num": 32}
JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gate")
    assert run("benchmark.stand_in", folder).returncode == 0
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | TINY))
    flags = ["--load-format", "dummy", "--served-model-name", "north", "--enable-metrics"]
    flags += ["--max-running-requests", RUNNING, "--max-queued-requests", QUEUED]
    with faulty_server(folder, *flags) as server:
        yield server


def send(server, route, data):
    return requests.post(server.url + route, data=data, headers=JSON, timeout=TIMEOUT)


def wait_for_open_requests(server, count):
    wait_until(lambda: server.get("/server_info").json()["open_requests"] == count)


@pytest.mark.parametrize(("route", "body"), VALID)
def test_the_requests_that_are_damaged_below_are_valid(server, route, body):
    answer = server.post(route, body)
    assert answer.ok, answer.text


@pytest.mark.parametrize("seed", range(3))
def test_a_damaged_request_is_served_or_refused_but_never_fails(server, seed):
    rng, fields, wrong, statuses = random.Random(seed), declared_fields(), [], set()
    for _ in range(200):
        route, body, changes = odd_request(rng, fields)
        answer = send(server, route, json.dumps(body))
        statuses.add(answer.status_code)
        fails_in_stream = answer.ok and 'data: {"error"' in answer.text
        if answer.status_code >= 500 or fails_in_stream or "site-packages" in answer.text:
            wrong.append((route, changes, answer.status_code, answer.text[-200:]))
    assert not wrong
    assert {200, 400} <= statuses
    assert "Traceback" not in server.log.read_text()
    wait_for_open_requests(server, 0)
    assert server.get("/health").ok


def test_a_clients_text_stays_on_its_line_of_the_log(server):
    logged = len(server.log.read_text())
    text = "\nReady at elsewhere\x1b[2J" + "a" * 5000
    chat = {"model": "north", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    for route, body in [
        ("/generate", {"text": "Hi", "sampling_params": {"regex": f"(?<{text}"}}),
        ("/generate", {"text": "Hi", "sampling_params": {"stop_regex": f"(?P<{text}>)"}}),
        ("/v1/messages", chat | {"tool_choice": {"type": "tool", "name": text}, "tools": [TOOL]}),
        ("/v1/responses", {"model": "north", "input": [{"type": text}]}),
    ]:
        assert server.post(route, body).status_code == 400
    lines = server.log.read_text()[logged:].splitlines()
    assert any(r"\nReady at elsewhere" in line for line in lines)
    assert all(line[0] == "[" and line.isprintable() and len(line) < 2000 for line in lines)


@pytest.mark.parametrize("route", ["/generate", "/v1/messages", "/v1/responses"])
def test_a_client_that_hangs_up_is_not_logged_as_an_error(server, route):
    logged = len(server.log.read_text())
    body = {"model": "north", "top_k": 5} | {
        "/generate": {"text": "Hi", "sampling_params": ENDLESS},
        "/v1/messages": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 60_000},
        "/v1/responses": {"input": "Hi", "max_output_tokens": 60_000},
    }[route]
    with pytest.raises(requests.Timeout):
        requests.post(server.url + route, json=body, timeout=1)
    wait_for_open_requests(server, 0)
    assert "error" not in server.log.read_text()[logged:].lower()


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: {"custom_params": {"a": nested(limits.MAX_JSON_DEPTH)}}, "nested"),
        (lambda: {"custom_params": {"a": [0] * limits.MAX_JSON_VALUES}}, "JSON values"),
        (lambda: {"regex": "a" * (limits.MAX_GRAMMAR_CHARACTERS + 1)}, "regex"),
        (lambda: {"n": RUNNING + QUEUED + 1}, "--max-queued-requests"),
        (lambda: {"n": 2, "logit_bias": dict.fromkeys(range(100_001), 1)}, "logit_bias"),
        (lambda: {"logit_bias": {"5": "inf"}}, "logit_bias"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_limit_is_refused_by_name(server, change, named, stream):
    answer = server.post("/generate", {"text": "a", "sampling_params": change(), "stream": stream})
    assert answer.status_code == 400
    assert named in answer.json()["error"]["message"]


@pytest.mark.parametrize(
    ("route", "body", "named"),
    [
        ("/generate", {"text": "\N{GRINNING FACE}" * 1_200_000}, "4800000 bytes"),
        ("/tokenize", {"prompt": ["\N{GRINNING FACE}" * 600_000] * 2}, "4800000 bytes"),
        ("/tokenize", {"prompt": ["a", 1]}, "prompt must hold texts"),
        ("/detokenize", {"tokens": [[1], [262_144]]}, "262144"),
        ("/generate", {"text": "a", "rid": [0] * 1025}, "rid may have at most 1024"),
        ("/generate", {"input_ids": [5] * 16_000, "logprob_start_len": 0} | TOP, "prompt logprobs"),
        ("/generate", {"text": "a", "sampling_params": ENDLESS} | TOP, "1048576 logprobs"),
    ],
    ids=range(7),
)
def test_work_that_would_stall_the_event_loop_is_refused(server, route, body, named):
    answer = server.post(route, body)
    assert answer.status_code == 400
    assert named in answer.json()["error"]["message"]


def test_tokenize_and_detokenize_agree_with_the_tokenizer(server):
    tokenizer = Tokenizer.from_file(str(server.folder / "tokenizer.json"))
    texts = ["", "Hello, wörld<|END_OF_TURN_TOKEN|>", "a b " * 200_000]
    ids = [tokenizer.encode(text).ids for text in texts]
    counted = server.post("/v1/tokenize", {"prompt": texts}).json()
    assert (counted["tokens"], counted["count"]) == (ids, list(map(len, ids)))
    bare = server.post("/tokenize", {"prompt": texts[1], "add_special_tokens": False}).json()
    assert (bare["tokens"], bare["count"]) == (ids[1][1:], len(ids[1]) - 1)
    assert server.post("/detokenize", {"tokens": ids}).json()["text"] == tokenizer.decode_batch(ids)
    kept = {"tokens": bare["tokens"], "skip_special_tokens": False}
    assert server.post("/v1/detokenize", kept).json() == {"text": texts[1]}


def test_docs_describe_the_routes_that_are_served(server):
    assert "openapi.json" in server.get("/docs").text
    paths = server.get("/openapi.json").json()["paths"]
    assert {"/generate", "/v1/chat/completions", "/v1/messages", "/v1/loads"} <= set(paths)
    assert [path for path in paths if not is_served(path)] == []


def test_a_stop_id_outside_the_vocabulary_is_harmless(server):
    sampling = {"max_new_tokens": 3, "min_new_tokens": 3, "stop_token_ids": [-1, 262_144, 2**40]}
    assert len(server.generate(text="a", sampling_params=sampling)["output_ids"]) == 3


def test_an_unstreamed_request_is_in_the_metrics_before_it_ends(server):
    def metric(name):
        lines = server.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"sglang:{name}{{"))

    wait_until(lambda: metric("gen_throughput") == 0)
    first_tokens = metric("time_to_first_token_seconds_count")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.generate, text="a", rid="open", sampling_params=ENDLESS)
        try:
            wait_until(lambda: metric("time_to_first_token_seconds_count") > first_tokens)
            wait_until(lambda: metric("gen_throughput") > 0)
            assert not answer.done()
        finally:
            server.post("/abort_request", {"rid": "open"})


def test_no_mapped_file_has_a_hole_that_a_full_dev_shm_would_make_fatal(server):
    """Writing into a hole of a mapped file is SIGBUS if there is no room for the page."""
    assert server.post("/generate", {"text": "a", "sampling_params": {"max_new_tokens": 2}}).ok
    processes = [psutil.Process(server.process.pid), *server.family]
    mapped = {each.path for process in alive(processes) for each in process.memory_maps()}
    files = {path: os.stat(path) for path in mapped if re.match("/dev/shm/.*mk_runtime", path)}
    assert {Path(path).suffix for path in files} == {"", ".db", ".shm"}
    assert [path for path, file in files.items() if 512 * file.st_blocks < file.st_size] == []


def test_a_text_far_beyond_any_context_is_refused_as_overflow(server):
    body = {"model": "north", "prompt": "a " * (limits.MAX_TEXT_BYTES // 2 + 1)}
    assert server.post("/v1/completions", body).json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_may_have_64_mib_and_no_more(server, chunked):
    def status(length):
        data = b'{"text": "a", "sampling_params": {"max_new_tokens": 1}}'.ljust(length)
        return send(server, "/generate", iter([data]) if chunked else data).status_code

    assert [status(2**26), status(2**26 + 1)] == [200, 413]


def test_a_full_queue_refuses_with_503_until_there_is_room(server):
    short = {"text": "a", "sampling_params": {"max_new_tokens": 1}}
    with ThreadPoolExecutor(RUNNING + QUEUED) as pool:
        for number in range(RUNNING + QUEUED):
            pool.submit(server.generate, text="a", rid=f"long {number}", sampling_params=ENDLESS)
        wait_for_open_requests(server, RUNNING + QUEUED)
        refused = [server.post("/generate", short | {"stream": each}) for each in (False, True)]
        is_healthy = server.get("/health").ok
        server.post("/abort_request", {"rid": "long"})
    assert [answer.status_code for answer in refused] == [503, 503]
    assert is_healthy
    assert server.post("/generate", short).ok


def test_a_stream_gives_the_same_tokens_beside_refused_requests(server):
    asked = {"input_ids": [5, 6, 7], "sampling_params": ENDLESS | {"max_new_tokens": 100}}
    alone = server.generate(**asked)["output_ids"]
    stream = server.events(**asked)
    next(stream)
    for data in (b"", b"[]", b"{", b"\xff", b'{"input_ids": [262144]}', b'{"text": NaN}'):
        assert send(server, "/generate", data).status_code == 400
    *_, last = stream
    assert last["output_ids"] == alone


def test_a_client_that_stops_reading_or_sending_is_dropped_and_one_that_waits_is_not():
    import uvicorn

    from mk_frontend.http.slow_clients import StallTimeoutProtocol

    async def flood(scope, receive, send):
        while (await receive()).get("more_body"):
            pass
        await asyncio.sleep(3 if scope["path"] == "/waits" else 0)
        await send({"type": "http.response.start", "status": 200})
        for more in [True] * 31 + [False]:
            await send({"type": "http.response.body", "body": bytes(2**20), "more_body": more})
        ended.append(scope["path"])

    def received(path, wait=lambda: None, end="\r\n"):
        with socket.create_connection(listener.getsockname()) as client:
            client.settimeout(60)
            head = f"GET {path} HTTP/1.1\r\nHost: a\r\nConnection: close\r\n"
            client.sendall((head + end).encode())
            wait()
            count = 0
            with contextlib.suppress(ConnectionResetError):
                while data := client.recv(2**20):
                    count += len(data)
            return count

    ended = []
    web = uvicorn.Server(uvicorn.Config(flood, http=StallTimeoutProtocol, lifespan="off"))
    with (
        mock.patch.object(StallTimeoutProtocol, "timeout", 2),
        socket.create_server(("127.0.0.1", 0)) as listener,
        ThreadPoolExecutor() as pool,
    ):
        pool.submit(web.run, [listener])
        try:
            waits = pool.submit(received, "/waits")
            halves = ["", "Content-Length: 9\r\n\r\n{"]
            unsent = [pool.submit(received, "/half", end=end) for end in halves]
            assert received("/stalls", lambda: wait_until(lambda: "/stalls" in ended)) < 2**25
            assert waits.result() > 2**25
            assert [each.result() for each in unsent] == [0, 0]
        finally:
            web.should_exit = True
