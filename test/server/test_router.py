"""Two CPU replicas behind sglang-router."""

import re
import signal

import psutil
import pytest

from support.faulty_server import write_model
from support.forks import forked, run_as_main
from support.servers import TIMEOUT, Server, alive, free_port, run, wait_until

CHAT = "/v1/chat/completions"


@pytest.fixture
def router(tmp_path):
    log, port = tmp_path / "log", free_port()
    flags = ["--model-path", write_model(tmp_path), "--dp-size", 2, "--port", port]
    flags += ["--api-key", "key", "--device", "cpu", "--max-total-tokens", 65_536]
    flags += ["--router-cache-threshold", 0.4]
    with forked(log, run_as_main, "support.forked_router", *flags) as process:
        wait_until(lambda: "Router ready" in log.read_text() or not process.is_alive(), TIMEOUT)
        assert process.is_alive()
        yield Server(f"http://127.0.0.1:{port}", process, log, {"Authorization": "Bearer key"})


def answered_by(router):
    _, _, since_ready = router.log.read_text().partition("Router ready")
    return re.findall(rf'^\[(\d)\].*"POST {CHAT}.* 200', since_ready, re.MULTILINE)


def take_turn(router, messages):
    """Returns the replica that answered, and how many tokens it had cached."""
    before = len(answered_by(router))
    response = router.post(CHAT, {"model": "any", "messages": messages, "max_tokens": 2})
    assert response.ok, response.text
    answer = response.json()
    messages.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"]})
    messages.append({"role": "user", "content": "Go on."})
    wait_until(lambda: len(answered_by(router)) > before)
    details = answer["usage"]["prompt_tokens_details"] or {}
    return answered_by(router)[-1], details.get("cached_tokens", 0)


def conversation(topic):
    return [{"role": "user", "content": f"{topic} is what I would like to hear about. " * 12}]


def test_conversations_stay_on_their_replicas(router):
    first, second = conversation("Astronomy"), conversation("Baking")
    # A new conversation goes to the replica with less to do, so keep the first one's busy.
    endless = {"model": "any", "messages": first, "stream": True, "ignore_eos": True}
    with router.post(CHAT, endless, stream=True) as stream:
        lines = stream.iter_lines(chunk_size=None)
        next(lines)
        wait_until(lambda: answered_by(router))
        take_turn(router, second)
    homes = answered_by(router)
    assert sorted(homes) == ["0", "1"]
    for _ in range(3):
        for messages, home in zip([first, second], homes, strict=True):
            replica, cached = take_turn(router, messages)
            assert replica == home
            assert cached >= 128


def test_bad_requests_shut_nobody_out(router):
    bad = {"model": "any", "messages": conversation("Chess"), "max_tokens": 10**6}
    assert [router.post(CHAT, bad).status_code for _ in range(30)] == [400] * 30
    take_turn(router, conversation("Chess"))


def test_requests_go_on_when_a_replica_dies_and_a_signal_ends_the_rest(router):
    messages = conversation("Diving")
    home, _ = take_turn(router, messages)
    launcher = psutil.Process(router.process.pid)
    everyone = launcher.children(recursive=True)
    flag = f"--base-gpu-id={home}"
    (doomed,) = [each for each in launcher.children() if flag in " ".join(each.cmdline())]
    doomed.send_signal(signal.SIGKILL)
    assert {take_turn(router, messages)[0] for _ in range(3)} == {"0", "1"} - {home}

    long = {"model": "any", "messages": messages, "max_tokens": 400, "ignore_eos": True}
    with router.post(CHAT, long | {"stream": True}, stream=True) as stream:
        lines = stream.iter_lines(chunk_size=None)
        next(lines)
        router.process.terminate()
        assert b'"finish_reason":"length"' in b"".join(lines)
    assert router.process.wait(TIMEOUT) == 0
    wait_until(lambda: not alive(everyone))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--tp", 2], "--tp-size 2"), (["--router-typo", 1], "--typo"), ([], "no-such-folder")],
)
def test_a_failed_start_names_its_cause(tmp_path, flags, cause):
    flags = ["--model", tmp_path / "no-such-folder", "--port", free_port(), "--dp", 2, *flags]
    finished = run("mk_runtime.launch_router", *flags)
    assert finished.returncode == 1
    assert cause in finished.stderr.splitlines()[-1]
