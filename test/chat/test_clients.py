"""The three chat routes with the real clients. Random weights call no tools, so a script speaks."""

import contextlib
import json

import anthropic
import pytest
from openai import NotFoundError
from tokenizers import Tokenizer

from support.north_answers import THOUGHT, action, text
from support.servers import run, serving, wait_until

pytestmark = pytest.mark.slow

COMMAND = {"type": "object", "properties": {"cmd": {"type": "string"}}, "required": ["cmd"]}
RUN = {"name": "run", "description": "Run a command."}
CHAT = {
    "model": "north",
    "tools": [{"type": "function", "function": RUN | {"parameters": COMMAND}}],
}
RESPONSES = {"model": "north", "tools": [{"type": "function", "parameters": COMMAND, **RUN}]}
MESSAGES = {"model": "north", "tools": [RUN | {"input_schema": COMMAND}], "max_tokens": 999}
QUESTION = {"role": "user", "content": "What is here?"}

ARGUMENTS = [{"cmd": "ls"}, {"cmd": 'cat "grüße 🙂.txt"\n' * 10}]
CALLS = action(*(("run", arguments) for arguments in ARGUMENTS))
RESULTS = ["a.txt", "Hello"]
FIRST_TURN = f"I should look.{THOUGHT}{CALLS}"
LAST_TURN = f"That is all.{THOUGHT}{text('One file.')}"
THINKS, DOES_NOT_THINK = "<|START_THINKING|>", f"<|START_THINKING|>{THOUGHT}"


class Model:
    def __init__(self, folder):
        self.folder = folder
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def will_say(self, output):
        (self.folder / "answer.txt").write_text(output)

    @contextlib.contextmanager
    def holding_back(self):
        (self.folder / "hold").touch()
        try:
            yield
        finally:
            (self.folder / "hold").unlink()

    @property
    def prompt(self):
        return (self.folder / "prompt.txt").read_text()

    def assert_sees_its_calls_answered(self):
        squeezed = "".join(self.prompt.split())
        assert "".join(f"{THINKS}{FIRST_TURN}".split()) in squeezed
        for index, result in enumerate(RESULTS):
            assert f'"tool_call_id":"{index}","results":{{"0":{{"content":"{result}"' in squeezed


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("north")
    assert run("benchmark.stand_in", folder).returncode == 0
    model = Model(folder)
    model.will_say("Warm")
    return model


@pytest.fixture(scope="module")
def server(model):
    flags = ["--load-format", "dummy", "--served-model-name", "north", "--enable-response-store"]
    flags += ["--incremental-streaming-output"]  # The other servers' outputs are cumulative.
    log = model.folder / "log"
    with serving(model.folder, log, *flags, module="support.scripted_server") as server:
        yield server


@pytest.fixture
def openai(server):
    return server.client()


@pytest.fixture
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)


def chat_both_ways(openai, **request):
    """The streamed choice, once it has been compared with the unstreamed one."""

    def essence(choice):
        message = choice.message
        calls = [(c.function.name, c.function.arguments) for c in message.tool_calls or ()]
        return choice.finish_reason, message.reasoning_content or "", message.content or "", calls

    with openai.chat.completions.stream(**request) as stream:
        events = list(stream)
        (choice,) = stream.current_completion_snapshot.choices
    assert essence(choice) == essence(openai.chat.completions.create(**request).choices[0])
    return choice, events


def test_chat_completions_round_trip(model, openai):
    model.will_say(FIRST_TURN)
    choice, events = chat_both_ways(openai, messages=[QUESTION], **CHAT)
    message = choice.message
    assert (choice.finish_reason, message.reasoning_content) == ("tool_calls", "I should look.")
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == ARGUMENTS
    assert sum(event.type == "tool_calls.function.arguments.delta" for event in events) > 2

    model.will_say(LAST_TURN)
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": result}
        for call, result in zip(message.tool_calls, RESULTS, strict=True)
    ]
    history = [QUESTION, message.model_dump(exclude_none=True), *results]
    choice, _ = chat_both_ways(openai, messages=history, **CHAT)
    assert (choice.finish_reason, choice.message.content) == ("stop", "One file.")
    model.assert_sees_its_calls_answered()


def test_responses_round_trip(model, openai):
    def respond(items):
        with openai.responses.stream(input=items, store=False, **RESPONSES) as stream:
            return stream.get_final_response()

    model.will_say(FIRST_TURN)
    first = respond([QUESTION])
    thought, *calls = first.output
    assert thought.content[0].text == "I should look."
    assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
    unstreamed = openai.responses.create(input=[QUESTION], store=False, **RESPONSES).output
    assert [call.arguments for call in unstreamed[1:]] == [call.arguments for call in calls]

    model.will_say(LAST_TURN)
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": result}
        for call, result in zip(calls, RESULTS, strict=True)
    ]
    said = [item.model_dump(exclude_none=True) for item in first.output]
    assert respond([QUESTION, *said, *results]).output_text == "One file."
    model.assert_sees_its_calls_answered()


def test_messages_round_trip(model, claude):
    def respond(messages):
        with claude.messages.stream(messages=messages, **MESSAGES) as stream:
            return stream.get_final_message()

    model.will_say(FIRST_TURN)
    first = respond([QUESTION])
    thought, *calls = first.content
    assert (first.stop_reason, thought.thinking) == ("tool_use", "I should look.")
    assert [call.input for call in calls] == ARGUMENTS
    unstreamed = claude.messages.create(messages=[QUESTION], **MESSAGES).content
    assert [call.input for call in unstreamed[1:]] == ARGUMENTS

    model.will_say(LAST_TURN)
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": result}
        for call, result in zip(calls, RESULTS, strict=True)
    ]
    said = {"role": "assistant", "content": first.content}
    last = respond([QUESTION, said, {"role": "user", "content": results}])
    assert (last.stop_reason, last.content[-1].text) == ("end_turn", "One file.")
    model.assert_sees_its_calls_answered()


def test_text_before_a_call(model, openai):
    model.will_say(f"hm{THOUGHT}{text('Looking.')}{CALLS}")
    choice, _ = chat_both_ways(openai, messages=[QUESTION], **CHAT)
    assert (choice.message.content, len(choice.message.tool_calls)) == ("Looking.", 2)


def test_no_route_completes_a_call_that_was_cut_off(model, openai, claude):
    output = THOUGHT + action(("run", {"cmd": "rm -r build/old"}))
    model.will_say(output)
    limit = len(model.tokenizer.encode(output.partition("/old")[0], add_special_tokens=False))

    choice, _ = chat_both_ways(openai, messages=[QUESTION], max_tokens=limit, **CHAT)
    (cut,) = choice.message.tool_calls
    assert (choice.finish_reason, cut.function.arguments) == ("length", '{"cmd": "rm -r build')

    request = {"input": [QUESTION], "max_output_tokens": limit, "store": False, **RESPONSES}
    *_, last = openai.responses.create(stream=True, **request)
    for response in (last.response, openai.responses.create(**request)):
        assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
        assert response.output[0].arguments == cut.function.arguments

    request = MESSAGES | {"messages": [QUESTION], "max_tokens": limit}
    with claude.messages.stream(**request) as stream:
        for message in (stream.get_final_message(), claude.messages.create(**request)):
            assert (message.stop_reason, message.content[0].input) == ("max_tokens", {})

    model.will_say(LAST_TURN)
    refusal = {"role": "tool", "tool_call_id": cut.id, "content": "Invalid JSON."}
    history = [QUESTION, choice.message.model_dump(exclude_none=True), refusal]
    assert chat_both_ways(openai, messages=history, **CHAT)[0].message.content == "One file."


@pytest.mark.parametrize(
    "switch",
    [
        {"reasoning_effort": "none"},
        {"thinking": {"type": "disabled"}},
        {"chat_template_kwargs": {"reasoning": False}},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"chat_template_kwargs": {"reasoning_effort": "none"}},
    ],
)
def test_template_and_parser_agree_that_thinking_is_off(model, openai, switch):
    model.will_say('{"a": 1}')
    answer = openai.chat.completions.create(model="north", messages=[QUESTION], extra_body=switch)
    assert answer.choices[0].message.content == '{"a": 1}'
    assert model.prompt.endswith(DOES_NOT_THINK)


def test_thinking_off_on_the_other_routes(model, openai, claude):
    model.will_say("Hi")
    response = openai.responses.create(input="Hi", reasoning={"effort": "none"}, **RESPONSES)
    assert response.output_text == "Hi"
    assert model.prompt.endswith(DOES_NOT_THINK)
    message = claude.messages.create(messages=[QUESTION], thinking={"type": "disabled"}, **MESSAGES)
    assert [block.text for block in message.content] == ["Hi"]
    assert model.prompt.endswith(DOES_NOT_THINK)


def test_an_answer_can_be_continued(model, openai):
    model.will_say(" file.<|END_TEXT|>")
    answer = openai.chat.completions.create(
        model="north",
        messages=[QUESTION, {"role": "assistant", "content": "One"}],
        extra_body={"continue_final_message": True},
    )
    assert answer.choices[0].message.content == " file."
    assert model.prompt.endswith(f"{DOES_NOT_THINK}<|START_TEXT|>One")


def test_developer_messages_reach_the_model_and_the_token_count(model, openai, server):
    messages = [{"role": "developer", "content": "Be brief."}, QUESTION]
    openai.chat.completions.create(model="north", messages=messages)
    assert f"<|SYSTEM_TOKEN|>{text('Be brief.')}" in model.prompt
    tokens = server.post("/v1/tokenize", {"model": "north", "messages": messages}).json()["tokens"]
    assert model.tokenizer.decode(tokens, skip_special_tokens=False) == model.prompt


def test_a_stored_response_carries_its_conversation(model, openai):
    model.will_say(LAST_TURN)
    first = openai.responses.create(model="north", input=[QUESTION], store=True)
    openai.responses.create(model="north", input="And now?", previous_response_id=first.id)
    assert QUESTION["content"] in model.prompt
    assert LAST_TURN in model.prompt


def test_a_background_response_is_retrieved_or_cancelled(model, openai):
    model.will_say(LAST_TURN)
    with model.holding_back():
        kept, dropped = (openai.responses.create(input="Hi", background=True) for _ in range(2))
        assert (kept.status, openai.responses.cancel(dropped.id).status) == ("queued", "cancelled")
    wait_until(lambda: openai.responses.retrieve(kept.id).status == "completed")
    assert openai.responses.retrieve(kept.id).output_text == "One file."
    assert openai.responses.retrieve(dropped.id).status == "cancelled"
    with pytest.raises(NotFoundError):
        openai.responses.retrieve(openai.responses.create(input="Hi", store=False).id)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/chat/completions", {"messages": [QUESTION], "n": 2}),
        ("/v1/chat/completions", {"messages": [QUESTION], "regex": "a+"}),
        ("/v1/responses", RESPONSES | {"input": "Hi", "tool_choice": "required"}),
        ("/v1/messages", MESSAGES | {"messages": [QUESTION]}),
        ("/v1/completions", {"prompt": "Hi"}),
        ("/generate", {"text": "Hi"}),
    ],
)
def test_a_stream_gets_its_headers_before_its_first_token(model, server, route, body):
    model.will_say(LAST_TURN)
    with model.holding_back():
        response = server.post(route, body | {"stream": True}, stream=True)
        assert response.status_code == 200
    assert response.text.count("data: ") > 9 and '"error":{' not in response.text


@pytest.mark.parametrize("stream", [False, True])
def test_only_a_schema_that_becomes_a_grammar_has_to_compile(model, server, stream):
    model.will_say(LAST_TURN)
    broken = {"type": "object", "properties": {"a": {"$ref": "#/nowhere"}}}
    body = {"input": "Hi", "stream": stream, "tools": [RUN | {"parameters": broken}]}
    assert server.post("/v1/responses", body).ok
    assert server.post("/v1/responses", body | {"tool_choice": "required"}).status_code == 400


def test_claude_codes_usual_request_leaves_no_line_in_the_log(model, server):
    model.will_say(LAST_TURN)
    logged = len(server.log.read_text())
    usual = {"thinking": {"type": "adaptive", "display": "omitted"}, "betas": ["any"]}
    assert server.post("/v1/messages", MESSAGES | usual | {"messages": [QUESTION]}).ok
    assert all("HTTP/1.1" in line for line in server.log.read_text()[logged:].splitlines())


def test_json_mode_is_announced_and_a_null_stream_is_no_stream(model, server):
    """The null is what sglang-router sends."""
    model.will_say(f"hm{THOUGHT}{{}}")
    body = {"model": "north", "input": "Hi", "text": {"format": {"type": "json_object"}}}
    answer = server.post("/v1/responses", body | {"stream": None}).json()
    assert answer["output"][-1]["content"][0]["text"] == "{}"
    assert "Answer in bare JSON" in model.prompt
