"""Each way in which a server ends: what clients see, the log, the exit status, what is left."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests

from mk_frontend import limits
from support.faulty_server import (
    KERNEL_FAULT,
    faulty_server,
    outlive_an_engine,
    share_an_engine,
    write_model,
)
from support.forks import forked
from support.servers import TIMEOUT, alive, wait_until

LONG = 60_000
CHAT = {"model": "any", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": LONG}
BODIES = {
    "/generate": {"text": "Hello", "sampling_params": {"max_new_tokens": LONG, "ignore_eos": True}},
    "/v1/completions": {"model": "any", "prompt": "Hi", "max_tokens": LONG, "ignore_eos": True},
    "/v1/chat/completions": CHAT | {"ignore_eos": True, "n": 2, "logprobs": True},
    "/v1/messages": CHAT | {"top_k": 5},
    "/v1/responses": {
        "model": "any",
        "input": "Hello",
        "max_output_tokens": LONG,
        "top_k": 5,
    },
}
WATCHDOG = ["--watchdog-timeout", 8]


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path)


@pytest.fixture
def pool():
    threads = ThreadPoolExecutor(32)
    yield threads
    threads.shutdown(wait=False)


def open_requests(server, pool, routes=tuple(BODIES)):
    """A streamed and an unstreamed request on each route."""
    before = server.get("/server_info").json()["open_requests"]
    answers = {
        (route, stream): pool.submit(server.post, route, BODIES[route] | {"stream": stream})
        for route in routes
        for stream in (False, True)
    }
    wanted = before + 2 * sum(BODIES[route].get("n", 1) for route in routes)
    wait_until(lambda: server.get("/server_info").json()["open_requests"] >= wanted)
    return answers


def assert_failed(answers, status, cause):
    for (route, stream), pending in answers.items():
        answer = pending.result()
        if stream and answer.status_code == 200:
            events = [line for line in answer.text.splitlines() if line.startswith("data: {")]
            text = " ".join(events[-3:])
            marks = [f'"status_code":{status}', '"error":', '"response.failed"']
            assert any(mark in text for mark in marks), (route, text)
        else:
            text = answer.text
            assert answer.status_code == status, (route, text)
        # SGLang keeps the causes of its own errors from Anthropic's clients.
        assert cause in text or route == "/v1/messages", (route, text)


def assert_nothing_is_left(server):
    wait_until(lambda: not alive(server.family))
    assert len(server.files) == 2
    assert not [path for path in server.files if path.exists()]


def assert_ends_loudly(server, answers, cause):
    assert_failed(answers, 500, cause)
    assert server.exit_status() == 1
    last_line = server.log.read_text().splitlines()[-1]
    assert last_line.startswith("Error: ")
    assert cause in last_line
    assert_nothing_is_left(server)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("kernel", KERNEL_FAULT.rstrip(".")),
        ("scheduler bug", "The scheduler failed (ZeroDivisionError: a bug)"),
        ("exit", "The scheduler exited with status 0"),
        ("detokenizer bug", "The detokenizer failed (ZeroDivisionError: a bug)"),
        ("tokenizer bug", "The tokenizer failed (ZeroDivisionError: a bug)"),
    ],
)
def test_a_failure_reaches_every_client_and_the_log(folder, pool, fault, cause):
    with faulty_server(folder) as server:
        answers = open_requests(server, pool)
        server.order(fault)
        assert_ends_loudly(server, answers, cause)


@pytest.mark.parametrize(
    ("title", "cause"),
    [
        ("scheduler", "The scheduler was ended by signal 9"),
        ("detokenizer", "The detokenizer was ended by signal 9"),
        ("sandbox", "The grammar compiler died"),
    ],
)
def test_a_killed_process_fails_running_queued_and_paused_requests(folder, pool, title, cause):
    with faulty_server(folder, "--max-running-requests", 2) as server:
        answers = open_requests(server, pool)
        assert server.post("/pause_generation", {"mode": "in_place"}).ok
        paused = open_requests(server, pool)
        server.child(title).kill()
        assert_failed(paused, 500, cause)
        assert_ends_loudly(server, answers, cause)


@pytest.mark.parametrize("name", ["scheduler", "detokenizer"])
def test_a_hang_fails_requests_and_health_and_shows_its_stack(folder, pool, name):
    with faulty_server(folder, *WATCHDOG) as server:
        answers = open_requests(server, pool, ["/generate"])
        server.order(f"{name} hang")

        def first_failed_health_check():
            while (answer := server.get("/health")).ok:
                pass
            return answer

        assert first_failed_health_check().status_code == 503
        assert_ends_loudly(server, answers, f"The {name} hung for 8 s")
        assert "in _hang" in server.log.read_text()


def test_a_hang_of_the_http_server_ends_it(folder, pool):
    with faulty_server(folder, *WATCHDOG) as server:
        open_requests(server, pool, ["/generate"])
        server.order("HTTP hang")
        assert_ends_loudly(server, {}, "The HTTP server hung for 8 s")
        assert "in _hang" in server.log.read_text()


def test_a_pause_is_no_hang_and_sigterm_to_all_processes_drains_it(folder, pool):
    with faulty_server(folder, *WATCHDOG) as server:
        sampling = {"max_new_tokens": 1000, "ignore_eos": True}
        stream = server.events(text="Hello", sampling_params=sampling)
        next(stream)
        assert server.post("/pause_generation", {"mode": "in_place"}).ok
        waiting = pool.submit(server.generate, text="Hello", sampling_params=sampling)
        server.process.join(12)
        assert server.get("/server_info").json()["open_requests"] == 2

        for process in [psutil.Process(server.process.pid), *server.family]:
            process.terminate()
        wait_until(lambda: "SIGTERM" in server.log.read_text())
        *_, last = stream
        assert len(last["output_ids"]) == len(waiting.result()["output_ids"]) == 1000
        assert server.exit_status() == 0
        assert_nothing_is_left(server)


def test_a_draining_server_takes_no_request_and_ctrl_c_ends_it_at_once(folder, pool):
    def is_closed():
        try:
            return not server.get("/ready").ok
        except requests.ConnectionError:
            return True

    with faulty_server(folder) as server:
        answers = open_requests(server, pool)
        server.process.terminate()
        wait_until(is_closed)
        assert not any(answer.done() for answer in answers.values())
        os.killpg(server.process.pid, signal.SIGINT)
        assert_failed(answers, 503, "The server was stopped")
        assert server.exit_status() == 130
        assert "Traceback" not in server.log.read_text()
        assert_nothing_is_left(server)


def test_a_half_sent_body_does_not_hold_up_sigterm(folder):
    with faulty_server(folder) as server, server.connect() as client:
        client.sendall(b"POST /generate HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n")
        client.sendall(b"Expect: 100-continue\r\n\r\n{")
        assert b" 100 " in client.recv(99)
        server.process.terminate()
        assert server.process.wait(limits.STALLED_CLIENT_SECONDS / 2) == 0
        assert "Traceback" not in server.log.read_text()


def test_a_dead_scheduler_is_noticed_at_the_limit_on_open_files(folder, pool):
    with faulty_server(folder) as server:
        answers = open_requests(server, pool, ["/generate"])
        http = psutil.Process(server.process.pid)
        http.rlimit(psutil.RLIMIT_NOFILE, (3, http.rlimit(psutil.RLIMIT_NOFILE)[1]))
        server.process.join(1)  # Ten ticks of the watchdog
        assert server.process.is_alive()
        server.child("scheduler").kill()
        assert_failed(answers, 500, "The scheduler was ended by signal 9")
        assert server.process.wait(60) == 1
        wait_until(lambda: not alive(server.family))


def test_ready_recovers_from_a_health_probe_during_a_pause(folder, monkeypatch):
    monkeypatch.setenv("HEALTH_SECONDS", "1")
    with faulty_server(folder) as server:
        assert server.post("/pause_generation", {"mode": "in_place"}).ok
        assert [server.get(route).status_code for route in ("/health", "/ready")] == [503, 503]
        assert server.post("/continue_generation", {}).ok
        assert server.get("/ready").ok


def test_sigkill_leaves_no_process_and_the_next_start_removes_its_files(folder, pool, tmp_path):
    with faulty_server(folder, "--enable-metrics") as killed:
        slow = {"type": "array", "items": {"type": "string", "maxLength": 9000}, "minItems": 900}
        body = {"text": "Hi", "sampling_params": {"json_schema": json.dumps(slow)}}
        pool.submit(killed.post, "/generate", body)
        sandbox = killed.child("sandbox")
        wait_until(lambda: killed.family.extend(jobs := sandbox.children()) or jobs)
        shared = {each.path for p in alive(killed.family[:2]) for each in p.memory_maps()}
        assert not [path for path in shared if path.startswith("/dev/shm/sem.")]
        killed.process.kill()
        wait_until(lambda: not alive(killed.family))
    with faulty_server(write_model(tmp_path / "next")):
        assert_nothing_is_left(killed)


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 0)])
def test_a_signal_during_start_up(folder, ending, status):
    (folder / "fault").write_text("slow start")
    with faulty_server(folder, ready=False) as server:
        wait_until(lambda: "Waiting." in server.log.read_text(), TIMEOUT)
        family = psutil.Process(server.process.pid).children(recursive=True)
        os.killpg(server.process.pid, ending)
        assert server.exit_status() == status
        assert "Traceback" not in server.log.read_text()
        wait_until(lambda: not alive(family))


def test_a_port_that_is_taken_during_start_up(folder):
    (folder / "fault").write_text("slow start")
    with faulty_server(folder, ready=False) as server:
        wait_until(lambda: "Waiting." in server.log.read_text(), TIMEOUT)
        with socket.create_server(("127.0.0.1", int(server.url.rpartition(":")[2]))):
            (folder / "fault").unlink()
            assert server.exit_status() == 1
        assert "Address already in use" in server.log.read_text().splitlines()[-1]


def test_start_up_gives_the_url_once_and_last(folder):
    with faulty_server(folder, "--max-total-tokens", 1024) as server:
        *steps, last = server.log.read_text().splitlines()
        assert last == (
            f"Ready at {server.url}: eager decode on cpu, KV for 1,024 tokens, context of 1,024."
        )
        for noise in (server.url, "Warning", "RLIMIT", "mismatch", "Radix", "yes/no"):
            assert not [line for line in steps if noise in line]


def test_an_engine_whose_scheduler_dies_raises_and_the_program_goes_on(folder):
    with forked(folder / "log", outlive_an_engine, folder) as program:
        program.join(TIMEOUT)
        assert program.exitcode == 0
    raised = [line for line in (folder / "log").read_text().splitlines() if "Raised" in line]
    assert len(raised) == 3
    assert all("The scheduler was ended by signal 9" in line for line in raised)


def test_an_engine_outlives_its_thread_and_serves_any_thread_and_loop(folder):
    with forked(folder / "log", share_an_engine, folder) as program:
        assert program.wait(TIMEOUT) == 0
    log = (folder / "log").read_text()
    answers, error = json.loads(log.splitlines()[-1])
    assert answers == [answers[0]] * 15
    assert len(answers[0]) == 8
    assert "The engine was shut down" in error
    assert "Traceback" not in log
