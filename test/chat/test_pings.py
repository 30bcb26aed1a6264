"""A stream that waits for its first token is kept alive by events that the real clients ignore."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
import uvicorn

from mk_frontend.http import streams
from support.chat_families import FAMILIES
from support.chat_rig import Rig

HI = [{"role": "user", "content": "Hi"}]
PINGS = 3


@pytest.fixture(scope="module")
def url():
    """The model begins only once the client has been sent some pings."""
    rig = Rig(FAMILIES["plain"].tokenizer())
    rig.will_say("Done.")
    recite = rig.manager.generate_request

    async def recite_after_pings(asked, http):
        outcome, sent = streams.outcome_of(http), asyncio.Semaphore(0)
        ping, outcome.ping = outcome.ping, lambda: sent.release() or ping()
        outcome.accepted.set()
        for _ in range(PINGS):
            await sent.acquire()
        async for output in recite(asked, http):
            yield output

    rig.manager.generate_request = recite_after_pings
    app = streams.RefuseBeforeStreaming(rig.app, most_open=1)
    web = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None))
    with (
        pytest.MonkeyPatch.context() as patch,
        socket.create_server(("127.0.0.1", 0)) as listener,
        ThreadPoolExecutor() as pool,
    ):
        patch.setattr(streams, "PING_SECONDS", 0.01)
        pool.submit(web.run, [listener])
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        web.should_exit = web.force_exit = True


@pytest.fixture
def client(url):
    return openai.OpenAI(base_url=url + "/v1", api_key="unused", max_retries=0, timeout=60)


def test_chat_completions(client):
    with client.chat.completions.stream(model="m", messages=HI) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        message = stream.get_final_completion().choices[0].message
    assert [chunk.choices[0].delta.content for chunk in chunks[:PINGS]] == [""] * PINGS
    assert (message.role, message.content) == ("assistant", "Done.")


def test_completions(client):
    texts = [
        c.choices[0].text for c in client.completions.create(model="m", prompt="a", stream=True)
    ]
    assert texts[:PINGS] == [""] * PINGS and "".join(texts) == "Done."


def test_responses(client):
    with client.responses.stream(model="m", input=HI) as stream:
        events = list(stream)
        assert stream.get_final_response().output_text == "Done."
    assert sum(event.type == "response.in_progress" for event in events) > PINGS
    assert [event.sequence_number for event in events] == list(range(len(events)))


def test_messages(url):
    client = anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0, timeout=60)
    with client.messages.stream(model="m", messages=HI, max_tokens=99) as stream:
        message = stream.get_final_message()
    assert (message.content[0].text, message.usage.output_tokens) == ("Done.", 5)
    assert message.usage.input_tokens > 0
