import asyncio
import threading
from types import SimpleNamespace

import pytest

from mk_frontend.sglang_compat import off_loop

MESSAGES = [{"role": "user", "content": "Hi"}]


class Recorder:
    """Stands in for the handler that tokenises. It notes its thread, and refuses the request."""

    supports_inline_system = True
    tokenizer_manager = SimpleNamespace(model_config=SimpleNamespace(is_multimodal=False))

    def __init__(self):
        self.threads = []

    def _process_messages(self, *args, **kwargs):
        self.threads.append(threading.current_thread())
        raise ValueError("noted")

    _convert_to_internal_request = _construct_input_messages = _process_messages

    def _validate_request(self, request):
        return None


@pytest.fixture
def recorder():
    off_loop.install()
    recorder = Recorder()
    yield recorder
    (thread,) = recorder.threads
    assert thread is not threading.main_thread()


@pytest.mark.parametrize("stream", [False, True])
def test_messages(recorder, stream):
    from sglang.srt.entrypoints.anthropic.protocol import AnthropicMessagesRequest

    request = AnthropicMessagesRequest(model="m", messages=MESSAGES, max_tokens=1, stream=stream)
    response = asyncio.run(off_loop.AnthropicServing(recorder).handle_messages(request, None))
    assert response.status_code == 400
    assert b"noted" in response.body


def test_responses(recorder):
    with pytest.raises(ValueError, match="noted"):
        asyncio.run(off_loop.OpenAIServingResponses._make_request(recorder, None, None, None))
