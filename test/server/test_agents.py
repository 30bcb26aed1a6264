"""What a coding agent relies on, on each of the three chat routes."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import anthropic
import openai
import pytest

from support.real_models import SMOL
from support.servers import run, wait_until

ROUTES = ["/v1/chat/completions", "/v1/responses", "/v1/messages"]
ONE_PAGE_CACHED = re.compile(r"(cached_tokens|cache_read_input_tokens)': 64")
ENDLESS = {"max_new_tokens": 4000, "ignore_eos": True}
LONG_TEXT = "Count on: " + " ".join(map(str, range(1500)))  # 6,400 tokens


def ask(server, route, text, max_tokens, stream):
    """Through the makers' own clients, which must raise before there is a stream to read."""
    messages, common = [{"role": "user", "content": text}], {"model": SMOL, "stream": stream}
    if route == "/v1/messages":
        client = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)
        return client.messages.create(messages=messages, max_tokens=max_tokens, **common)
    if route == "/v1/responses":
        return server.client().responses.create(input=text, max_output_tokens=max_tokens, **common)
    return server.client().chat.completions.create(
        messages=messages, max_tokens=max_tokens, **common
    )


def body(route, system, text, max_tokens):
    user = {"role": "user", "content": text}
    if route == "/v1/responses":
        fields = {"instructions": system, "input": text, "max_output_tokens": max_tokens}
    elif route == "/v1/messages":
        blocks = [{"type": "text", "text": line} for line in system.split("\n")]
        fields = {"system": blocks, "messages": [user], "max_tokens": max_tokens}
    else:
        messages = [{"role": "system", "content": system}, user]
        fields = {"messages": messages, "max_tokens": max_tokens}
    return {"model": SMOL} | fields


def is_idle(server):
    load = server.load()
    return load["num_running_reqs"] == load["num_waiting_reqs"] == load["num_used_tokens"] == 0


@pytest.fixture
def idle(smol):
    smol.flush()
    wait_until(lambda: is_idle(smol))
    yield smol
    smol.post("/abort_request", {"abort_all": True})


@pytest.fixture
def decoding(idle):
    """With a stream running, prefill goes in short chunks."""
    bystander = idle.events(text="a", sampling_params=ENDLESS)
    next(bystander)
    yield idle
    bystander.close()
    wait_until(lambda: is_idle(idle))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("text", "max_tokens", "sentence"),
    [
        (LONG_TEXT * 2, 1, r"prompt is too long: \d+ tokens > 8191 maximum"),
        ("Hi", 9000, r"input length and `max_tokens` exceed context limit: \d+ \+ \d+ > 8192"),
    ],
    ids=["prompt", "max_tokens"],
)
def test_context_overflow_is_a_400_in_known_words(smol, route, stream, text, max_tokens, sentence):
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)) as refusal:
        ask(smol, route, text, max_tokens, stream)
    error = refusal.value.response.json()["error"]
    assert re.match(sentence, error["message"])
    assert "maximum context length is 8192 tokens" in error["message"]
    assert error["type"] == "invalid_request_error"
    assert route == "/v1/messages" or refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize("route", ROUTES)
def test_any_other_refusal_comes_before_the_stream_too(smol, route):
    logged = len(smol.log.read_text())
    response = smol.post(route, body(route, "Be brief.", "Hi", 4) | {"stream": True, "top_k": -5})
    assert response.status_code == 400
    assert "top_k" in response.text
    assert "Traceback" not in smol.log.read_text()[logged:]


@pytest.mark.parametrize("limit", [1, 2, 3])
@pytest.mark.parametrize("route", ROUTES)
def test_the_output_limit_is_exact(smol, route, limit):
    asked = body(route, "Be long.", "Tell me a story.", limit) | {"temperature": 0}
    usage = smol.post(route, asked).json()["usage"]
    assert usage.get("output_tokens", usage.get("completion_tokens")) == limit


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_needs_room_for_a_token(smol, stream):
    with pytest.raises(openai.BadRequestError, match="max_output_tokens must be at least 1, not 0"):
        ask(smol, "/v1/responses", "Hi", 0, stream)


@pytest.mark.parametrize("route", ROUTES)
def test_the_billing_header_does_not_defeat_the_cache(smol, route):
    def usage(header):
        asked = body(route, header + "Be brief. " * 30, "Hi", 3) | {"temperature": 0}
        return smol.post(route, asked).json()["usage"]

    smol.flush()
    usage("")
    warm = usage("")
    assert ONE_PAGE_CACHED.search(str(warm))
    assert usage("x-anthropic-billing-header: cc_version=2.1.150.539; cch=1fdf3;\n") == warm


@pytest.mark.parametrize("route", ROUTES)
def test_a_system_prompt_is_shared_while_its_first_conversation_is_prefilled(smol, decoding, route):
    system = "Be brief. " * 30
    with ThreadPoolExecutor() as pool:
        first = pool.submit(smol.post, route, body(route, system, LONG_TEXT, 3))
        wait_until(lambda: smol.load()["num_used_tokens"] > 6000)
        second = smol.post(route, body(route, system, "Hi", 3)).json()["usage"]
        assert not first.done()
        smol.post("/abort_request", {"abort_all": True})
    assert ONE_PAGE_CACHED.search(str(second))


@pytest.mark.parametrize("stream", [False, True])
def test_an_abort_ends_every_sample(smol, idle, stream):
    asked = {"text": "a", "rid": "family", "sampling_params": ENDLESS | {"n": 3}}
    with ThreadPoolExecutor() as pool:
        answers = pool.submit(
            lambda: list(smol.events(**asked)) if stream else smol.generate(**asked)
        )
        wait_until(lambda: smol.load()["num_running_reqs"] == 3)
        smol.post("/abort_request", {"rid": "family"})
        reasons = [answer["meta_info"]["finish_reason"] for answer in answers.result()]
    assert [reason["type"] for reason in reasons if reason] == ["abort"] * 3
    wait_until(lambda: is_idle(smol))


def test_an_abort_ends_samples_whose_prompt_is_being_prefilled(smol, decoding):
    sampling = {"max_new_tokens": 1000, "ignore_eos": True, "n": 3}
    with ThreadPoolExecutor() as pool:
        answers = pool.submit(smol.generate, text=LONG_TEXT, rid="early", sampling_params=sampling)
        wait_until(lambda: smol.load()["num_used_tokens"] > 6000)
        smol.post("/abort_request", {"rid": "early"})
        ends = [(a["meta_info"]["finish_reason"]["type"], a["text"]) for a in answers.result()]
    assert ends == [("abort", "")] * 3


@pytest.mark.parametrize(
    ("route", "stream"), [*((route, True) for route in ROUTES), ("/v1/messages", False)]
)
def test_hanging_up_stops_the_work_and_leaks_no_page(smol, idle, route, stream):
    """At this temperature the model all but never stops by itself."""
    asked = body(route, "Be brief.", "Hi", 8000) | {"stream": stream, "temperature": 100}
    sent = json.dumps(asked).encode()
    address = urlsplit(smol.url)
    with socket.create_connection((address.hostname, address.port)) as connection:
        head = f"POST {route} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
        connection.sendall(f"{head}Content-Length: {len(sent)}\r\n\r\n".encode() + sent)
        wait_until(lambda: smol.load()["num_used_tokens"] > 0)
        if stream:
            assert b"200 OK" in connection.recv(100)
    wait_until(lambda: is_idle(smol))
    assert smol.post("/flush_cache").ok


def test_the_tokenising_benchmark(tmp_path):
    flags = ["--tokens", 9000, "--turns", 12, "--repeats", 1, "--output", tmp_path / "out"]
    ran = run("benchmark.tokenise", *flags)
    assert ran.returncode == 0, ran.stderr
    rows = json.loads((tmp_path / "out").read_text())
    assert [row["route"] for row in rows] == ROUTES
    assert [row["tokens"] for row in rows] == pytest.approx([9000] * 3, rel=0.25)
