"""What each API promises of its replies, and the options that SGLang adds."""

import asyncio
import json
import threading
from http import HTTPStatus

import pytest
from starlette.testclient import TestClient

from mk_frontend.api.logprobs import Vocabulary
from mk_frontend.chat.prompts import PromptBuilder
from support.chat_dialects import Chat, Messages, Responses
from support.chat_families import FAMILIES
from support.chat_rig import Rig, events_of, rig_of

NORTH = FAMILIES["stand-in"]
TOOLS = {"now": {"type": "object"}, "later": {"type": "object"}}
HI = [{"role": "user", "content": "Hi"}]
both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def name():
    return "stand-in"


def bodies_of(reply, stream):
    assert reply.status_code == 200, reply.text
    return events_of(reply) if stream else [reply.json()]


@both_ways
def test_a_stop_sequence_is_reported_as_such(rig, stream):
    rig.will_say(NORTH.writes("Hm.", "One. END Two."))
    bodies = bodies_of(Messages(stream).send(rig, HI, stop_sequences=["zz", "END"]), stream)
    ending = bodies[-2]["delta"] if stream else bodies[0]
    assert (ending["stop_reason"], ending["stop_sequence"]) == ("stop_sequence", "END")


def test_replies_spell_out_the_defaults_that_sglang_does(rig):
    rig.will_say(NORTH.writes("Hm.", "", [("now", {})]))
    *_, call, _ = [each["choices"][0] for each in events_of(Chat(True).send(rig, HI, TOOLS))]
    assert call["delta"].keys() == {"role", "content", "reasoning_content", "tool_calls"}
    bare = {"type": "function", "name": "now"}
    (echoed,) = Responses(False).send(rig, HI, [bare]).json()["tools"]
    assert echoed == bare | {"description": None, "parameters": None, "strict": False}


def test_an_aborted_answer_never_looks_complete(api, rig):
    rig.will_say(NORTH.writes("Hm.", "", [("now", {})]), finish={"type": "abort", "message": "No."})
    if not isinstance(api, Messages):
        assert api.ask(rig, HI, TOOLS).ending == "failed"
    elif api.stream:
        kinds = [event["type"] for event in events_of(api.send(rig, HI, TOOLS))]
        assert kinds[-1] == "error" and not {"message_delta", "message_stop"} & set(kinds)
    else:
        assert api.send(rig, HI, TOOLS).status_code == 500


@pytest.mark.parametrize("kind", [Chat, Responses, Messages])
def test_a_stream_that_fails_ends_with_the_error(rig, kind):
    failure = {"type": "abort", "message": "It broke.", "status_code": HTTPStatus(500)}
    rig.will_say(NORTH.writes("Hm.", "Done."), finish=failure)
    *before, last = events_of(kind(True).send(rig, HI))
    assert last.get("response", last)["error"]["message"] == "It broke."
    assert not any(word in str(before) for word in ("'stop'", "end_turn", "response.completed"))


def test_any_model_name_is_served_and_repeated(api, rig):
    assert '"model":"qwen3:8b"' in api.send(rig, HI, model="qwen3:8b").text
    assert rig.manager.asked.lora_path is None


def test_any_model_name_is_an_alias_of_the_served_one(rig):
    card = TestClient(rig.app).get("/v1/models/anthropic/claude-sonnet").json()
    assert (card["id"], card["max_model_len"]) == ("served", rig.manager.context_len)


@pytest.mark.parametrize(
    "sent",
    [
        {"thinking_blocks": [{"type": "thinking", "thinking": "THOUGHT", "signature": "s"}]},
        {"reasoning_details": [{"type": "reasoning.text", "text": "THOUGHT"}]},
        {"reasoning_details": [{"type": "reasoning.summary", "summary": "THOUGHT"}]},
    ],
)
def test_thinking_comes_back_in_the_fields_of_proxies(rig, sent):
    chat = Chat(False)
    (answer,), result = chat.answer(calls=[("a", "now", {})]), chat.results(("a", "RESULT"))
    chat.ask(rig, [*HI, answer | {"reasoning_content": "THOUGHT"}, *result], TOOLS)
    expected = rig.prompt
    chat.ask(rig, [*HI, answer | sent, *result], TOOLS)
    assert "THOUGHT" in expected and rig.prompt == expected


def test_each_form_of_tool_choice(api, rig):
    if isinstance(api, Messages):
        choices = [{"type": "none"}, {"type": "any"}, {"type": "tool", "name": "later"}]
    else:
        named = {"function": {"name": "later"}} if isinstance(api, Chat) else {"name": "later"}
        choices = ["none", "required", {"type": "function"} | named]
    for choice, forced in zip(choices, [[], ["now", "later"], ["later"]], strict=True):
        api.ask(rig, HI, TOOLS, tool_choice=choice)
        grammar = rig.manager.asked.sampling_params["structural_tag"] or ""
        assert [each for each in TOOLS if each in grammar] == forced
        assert ("About now." in rig.prompt) == bool(forced)
    assert "later, which is not in tools" in api.send(rig, HI, {"now": {}}, tool_choice=choice).text
    api.ask(rig, HI, [api.tool("now", {"type": "object"}, strict=True)])
    assert "now" in rig.manager.asked.sampling_params["structural_tag"]


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_narrow_the_calls_and_not_the_prompt(rig, mode):
    choice = {"type": "allowed_tools", "mode": mode, "tools": [{"name": "later"}]}
    Responses(False).ask(rig, HI, TOOLS, tool_choice=choice, max_output_tokens=99.0)
    assert "About now." in rig.prompt
    grammar = rig.manager.asked.sampling_params["structural_tag"]
    assert [each for each in TOOLS if each in grammar] == ["later"]


def test_a_schema_for_the_answer_becomes_a_grammar(api, rig):
    wanted = {"type": "json_schema", "name": "a", "schema": {"title": "WANTED"}}
    fields = {
        Chat: {"response_format": {"type": "json_schema", "json_schema": wanted}},
        Responses: {"text": {"format": wanted}},
        Messages: {"output_config": {"format": wanted}},
    }[type(api)]
    api.ask(rig, HI, **fields)
    assert json.loads(rig.manager.asked.sampling_params["json_schema"]) == wanted["schema"]
    assert "WANTED" in rig.prompt
    forced = {"type": "any"} if isinstance(api, Messages) else "required"
    assert "cannot be combined" in api.send(rig, HI, TOOLS, tool_choice=forced, **fields).text


def test_counting_and_tokenising_agree_with_the_prompt(rig):
    Messages(False).ask(rig, HI, TOOLS)
    tools = [Messages(False).tool(*each) for each in TOOLS.items()]
    counted = rig.post("/v1/messages/count_tokens", {"messages": HI, "tools": tools}).json()
    assert counted == {"input_tokens": len(rig.ids)}
    Chat(False).ask(rig, HI)
    assert rig.post("/tokenize", {"messages": HI}).json()["tokens"] == rig.ids
    closed = rig.post("/v1/tokenize", {"messages": HI, "add_generation_prompt": False}).json()
    assert closed["tokens"] == rig.ids[:-3]


def test_sglangs_options_of_a_chat(rig):
    rig.will_say(output := NORTH.writes("Let me see.", "Done."), tokens_a_step=1)
    assert Chat(True).ask(rig, HI, separate_reasoning=False).text.startswith("Let me see.")
    events = events_of(Chat(True).send(rig, HI, stream_reasoning=False))
    thoughts = [event["choices"][0]["delta"]["reasoning_content"] for event in events]
    assert list(filter(None, thoughts)) == ["Let me see."]

    ids = {"return_input_ids_in_sglext": True, "return_output_ids_in_sglext": True}
    usage = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    *chunks, extension, last = events_of(Chat(True).send(rig, HI, **ids | usage))
    written = rig.tokenizer.encode(output)
    assert extension["sglext"] == {"input_ids": rig.ids, "output_ids": [written]}
    assert chunks[-1]["usage"] == last["usage"]
    assert last["usage"]["total_tokens"] == len(rig.ids) + len(written)

    asked = {"input_ids": [5, 6], "return_token_ids": True, "return_meta_info": True, "rid": "mine"}
    (choice,) = Chat(False).send(rig, HI, **asked).json()["choices"]
    assert (choice["prompt_token_ids"], choice["response_token_ids"]) == ([5, 6], written)
    assert (choice["meta_info"]["id"], choice["message"]["content"]) == ("mine", "Done.")

    rig.will_say("Only thinking.")
    assert Chat(False).ask(rig, HI, chat_template_kwargs={"force_nonempty_content": True}).text


def test_preferred_sampling_fills_only_what_the_client_left_out(api):
    preferred = {"temperature": 0.25, "top_k": 3, "presence_penalty": 1.5}
    rig = Rig(NORTH.tokenizer(), preferred_sampling_params=preferred)
    api.ask(rig, HI, top_k=7)
    assert rig.manager.asked.sampling_params.items() >= (preferred | {"top_k": 7}).items()


def test_without_parsers_the_output_is_raw(api):
    rig = Rig(NORTH.tokenizer(), reasoning_parser=None, tool_call_parser=None)
    rig.will_say(output := NORTH.writes("Hm.", "", [("now", {})]))
    assert api.ask(rig, api.says("developer", "RULE") + HI, TOOLS).text == output
    assert "RULE" in rig.prompt


def test_a_template_that_is_built_into_sglang(api):
    rig = Rig(FAMILIES["plain"].tokenizer(), template_name="chatml")
    api.ask(rig, api.says("system", "RULE") + HI)
    assert rig.prompt == (
        "<|im_start|>system\nRULE<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    )
    assert "<|im_end|>" in rig.manager.asked.sampling_params["stop"]


@pytest.mark.parametrize(("template", "named"), [(None, "--chat-template"), ("{% if", "Line 1")])
def test_without_a_usable_template_only_chats_are_refused(api, template, named):
    tokenizer = NORTH.tokenizer()
    tokenizer.chat_template = template
    rig = Rig(tokenizer)
    assert named in api.send(rig, HI).json()["error"]["message"]
    assert rig.post("/v1/completions", {"prompt": "Hi"}).status_code == 200


@both_ways
def test_logprobs_spell_every_byte(rig, stream):
    rig.will_say(output := NORTH.writes("Hm.", "Grüße 🙂"), tokens_a_step=3)
    bodies = bodies_of(Chat(stream).send(rig, HI, logprobs=True, top_logprobs=2), stream)
    entries = [e for b in bodies for e in (b["choices"][0]["logprobs"] or {}).get("content", ())]
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == output
    assert [(top["token"], top["logprob"]) for top in entries[0]["top_logprobs"]] == [
        ("!", 0),
        ('"', -1),
    ]
    said = Responses(stream).ask(rig, HI, include=["message.output_text.logprobs"], top_logprobs=2)
    assert said.history[-1]["content"][0]["logprobs"] == entries


@both_ways
def test_a_custom_tool_takes_free_text_and_a_cut_one_is_not_runnable(rig, stream):
    api, patch = Responses(stream), '*** Begin "é"\n' * 20
    tools = [
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "DEF"}}
    ]
    rig.will_say(output := NORTH.writes("Hm.", "", [("patch", {"input": patch})]))
    said = api.ask(rig, HI, tools)
    call, expected = said.history[-1], rig.prompt + output
    assert (call["type"], call["input"]) == ("custom_tool_call", patch)
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "OK"}
    api.ask(rig, [*HI, *said.history, result], tools)
    assert rig.prompt.startswith(expected) and "DEF" in expected

    last = bodies_of(api.send(rig, HI, tools, max_output_tokens=150), stream)[-1]
    cut = last.get("response", last)["output"][-1]
    assert cut["status"] == "incomplete" and cut["input"].startswith('{"input": "*** Begin')


@both_ways
def test_reasoning_comes_back_from_its_summary_or_its_packed_state(rig, stream):
    api, fields = Responses(stream), {"include": ["reasoning.encrypted_content"]}
    thought, message = api.ask(rig, HI, reasoning={"summary": "auto"}, **fields).history
    for kept in ("summary", "encrypted_content"):
        api.ask(rig, [*HI, {"type": "reasoning", kept: thought[kept]}, message, *HI])
        assert "<|START_THINKING|>Hm.<|END_THINKING|><|START_TEXT|>Done." in rig.prompt


@pytest.mark.parametrize(
    ("route", "body", "spied"),
    [
        ("/v1/chat/completions", {"messages": HI, "logprobs": True}, 2),
        ("/v1/chat/completions", {"messages": HI, "logprobs": True, "stream": True}, 2),
        ("/v1/responses", {"input": HI, "include": ["message.output_text.logprobs"]}, 2),
        ("/v1/messages", {"messages": HI, "max_tokens": 9, "stream": True}, 1),
        ("/v1/messages/count_tokens", {"messages": HI}, 1),
        ("/tokenize", {"messages": HI}, 1),
        ("/v1/completions", {"prompt": "Hi", "logprobs": 1}, 1),
    ],
)
def test_prompts_and_logprobs_are_built_off_the_event_loop(monkeypatch, route, body, spied):
    threads = {}

    def spy_on(real):
        def noting(*args, **kwargs):
            threads.setdefault(real, set()).add(threading.current_thread())
            return real(*args, **kwargs)

        return noting

    monkeypatch.setattr(PromptBuilder, "build", spy_on(PromptBuilder.build))
    monkeypatch.setattr(Vocabulary, "_token", spy_on(Vocabulary._token))
    rig = Rig(NORTH.tokenizer())
    rig.will_say("Hm.")
    assert asyncio.run(rig.send(route, json.dumps(body).encode())).status_code == 200
    assert len(threads) == spied
    assert threading.current_thread() not in set().union(*threads.values())


@both_ways
@pytest.mark.parametrize("echo", [False, True])
def test_text_offset_counts_characters_from_the_start_of_the_prompt(stream, echo):
    rig, prompt, output = rig_of("plain"), "é<|im_start|>a", "b🙂<|im_end|>c"
    rig.will_say(output, tokens_a_step=2)
    body = {"prompt": prompt, "logprobs": 0, "echo": echo, "stream": stream}
    choices = [each["choices"][0] for each in bodies_of(rig.post("/v1/completions", body), stream)]
    assert "".join(choice["text"] for choice in choices) == prompt * echo + "b🙂c"
    offsets = [offset for choice in choices for offset in choice["logprobs"]["text_offset"]]
    assert offsets == [0, 0, 1, 13] * echo + [14, 15, 15, 15, 15, 16, 16]


@both_ways
def test_suffix_is_honoured_or_refused(name, stream):
    body = {"prompt": "def f():", "suffix": "return 1", "stream": stream}
    refusal = rig_of(name).post("/v1/completions", body)
    assert refusal.status_code == 400 and "suffix" in refusal.text
    rig = rig_of("qwen3-coder")
    assert rig.post("/v1/completions", body).status_code == 200
    assert rig.manager.asked.text == "<|fim_prefix|>def f():<|fim_suffix|>return 1<|fim_middle|>"
