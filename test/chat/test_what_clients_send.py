"""Each kind of thing that a client may send reaches the model, on every route and family."""

import base64
import json

import pytest

from mk_frontend.limits import MAX_JSON_VALUES
from support.chat_dialects import Chat, Messages, Responses
from support.chat_families import CALLING, FAMILIES, THINKING, dumps
from support.chat_rig import Rig, rig_of

PATH = {"type": "object", "properties": {"path": {"type": "string"}}}
TOOLS = {"show": PATH, "now": {"type": "object", "properties": {}}}
SWITCHING = [name for name in THINKING if FAMILIES[name].can_stop_thinking]
NOTE = "was left out here"


def assert_in_order(prompt, *texts):
    place = 0
    for text in texts:
        assert text in prompt[place:], f"{text!r} is missing or misplaced in:\n{prompt}"
        place = prompt.index(text, place) + len(text)


def after_a_call(api, result, arguments=None):
    call = "c1", "show", {"path": "ARGUMENT"} if arguments is None else arguments
    return api.user("QUESTION") + api.answer("Hm.", "", [call]) + api.results(("c1", result))


@pytest.mark.parametrize("name", [*CALLING, "plain"])
def test_an_ordinary_chat_renders_as_in_transformers(api, rig, family):
    tools = TOOLS if family.calls else None
    calls = [("c1", "show", {"path": "é"})] if tools else []

    def chat(api):
        middle = api.results(("c1", 'a "b"\n')) if calls else api.user("More.")
        answer = api.answer("", "" if calls else "Sure.", calls)
        return api.says("system", "Be brief.") + api.user("Look.") + answer + middle

    api.ask(rig, chat(api), tools)
    messages = [{k: v for k, v in each.items() if v} for each in chat(Chat(False))]
    for call in messages[2].get("tool_calls", ()):
        call["function"]["arguments"], messages[2]["content"] = {"path": "é"}, ""
    offered = tools and [Chat(False).tool(*each) for each in tools.items()]
    expected = rig.tokenizer.apply_chat_template(messages, offered, add_generation_prompt=True)
    assert rig.prompt == rig.tokenizer.decode(expected["input_ids"])
    assert rig.ids == expected["input_ids"]


def test_an_image_becomes_a_note_wherever_it_is(api, rig):
    parts = [api.text_part("BEFORE"), api.image, api.text_part("AFTER")]
    assert api.ask(rig, after_a_call(api, parts) + api.user(parts), TOOLS).text == "Done."
    assert_in_order(rig.prompt, *["BEFORE", "An image " + NOTE, "AFTER"] * 2)


def test_a_text_document_is_read_and_a_pdf_or_audio_is_noted(api, rig):
    text, pdf = (base64.b64encode(each).decode() for each in ("\ufeffGrüße".encode(), b"%PDF-1.7"))
    audio = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
    parts = [api.file("text/plain", text), api.file("application/pdf", pdf), audio, {"type": "new"}]
    api.ask(rig, api.user(parts))
    assert_in_order(rig.prompt, "Grüße", "A file " + NOTE, "Audio " + NOTE, "new " + NOTE)


@pytest.mark.parametrize(("encoding", "read"), [("utf-16", "Café au"), ("latin-1", "Caf\ufffd au")])
def test_a_text_document_need_not_be_utf_8(api, encoding, read):
    data, rig = base64.b64encode("Café au lait".encode(encoding)).decode(), rig_of("plain")
    api.ask(rig, api.user([api.file("text/csv", data)]))
    assert read in rig.prompt


def test_names_refusals_and_spoken_answers_are_not_dropped(rig):
    answer = {"role": "assistant", "content": "TEXT", "refusal": "REFUSAL", "audio": {"id": "a"}}
    Chat(False).ask(rig, [{"role": "user", "name": "Ada", "content": "ASK"}, answer])
    assert_in_order(rig.prompt, "Ada: ASK", "TEXT", "REFUSAL", "Audio " + NOTE)


@pytest.mark.parametrize("api", [Responses(False), Messages(False)], ids=repr)
def test_calls_in_another_routes_form_are_refused_rather_than_lost(api):
    reply = api.send(rig_of("stand-in"), after_a_call(Chat(False), "RESULT")[:2], TOOLS)
    assert reply.status_code == 400 and "tool_calls" in reply.text


def test_instructions_stay_in_their_place(api, rig):
    def rule(text):
        return api.says("system" if text == "RULE-3" else "developer", text)

    history = rule("RULE-1") + rule("RULE-2") + api.user("ASK-1") + rule("RULE-3")
    api.ask(rig, history, TOOLS)
    history += api.answer("", "ANSWER") + rule("RULE-4") + api.user("ASK-2")
    before = rig.prompt.partition("RULE-3")[0]
    api.ask(rig, history, TOOLS)
    assert_in_order(rig.prompt, "RULE-1", "RULE-2", "ASK-1", "RULE-3", "ANSWER", "RULE-4", "ASK-2")
    assert rig.prompt.startswith(before)


def test_a_chat_need_not_open_with_the_user(api, rig):
    api.ask(rig, api.says("system", "RULE"), TOOLS)
    assert "RULE" in rig.prompt
    api.ask(rig, after_a_call(api, "RESULT")[1:] + api.user("ASK"), TOOLS)
    assert_in_order(rig.prompt, "ARGUMENT", "RESULT", "ASK")
    api.ask(rig, api.user(text := "<tool_response>RESULT</tool_response>"))
    assert text in rig.prompt


@pytest.mark.parametrize("level", ["none", "minimal", "high", "max"])
def test_any_effort_is_served(api, rig, name, family, level):
    is_off = level == "none" and family.can_stop_thinking
    rig.will_say(family.writes(None if is_off else "Hm.", "Done."))
    said = api.ask(rig, api.user("Hi"), **api.effort(level))
    thinks = bool(family.thinking) and not is_off
    assert (said.reasoning, said.text) == ("Hm." * thinks, "Done.")
    assert rig.manager.asked.require_reasoning == thinks
    if name == "qwen3.8" and thinks:
        assert f"set to {'low' if level == 'minimal' else 'xhigh'}." in rig.prompt


@pytest.mark.parametrize("name", SWITCHING)
def test_a_request_overrides_the_servers_default_for_thinking(api, family):
    rig = Rig(family.tokenizer(), default_chat_template_kwargs={"enable_thinking": False})
    by_variable = {"chat_template_kwargs": {"enable_thinking": True}}
    for fields, thinks in [({}, False), (api.effort("low"), True), (by_variable, True)]:
        api.ask(rig, api.user("Hi"), **fields)
        assert rig.manager.asked.require_reasoning == thinks


def test_several_calls_with_text_and_results_in_any_order(api, rig):
    calls = [(f"c{n}", "show", {"path": f"PATH-{n}"}) for n in (1, 2, 3)]
    results = api.results(("c3", "RESULT-3"), ("c1", "RESULT-1"), ("c2", "RESULT-2"))
    api.ask(rig, api.user("ASK") + api.answer("Hm.", "TEXT", calls) + results, TOOLS)
    assert_in_order(rig.prompt, "ASK", "TEXT", "PATH-1", "PATH-2", "PATH-3", "RESULT-3")
    assert_in_order(rig.prompt, "PATH-1", "RESULT-1", "RESULT-2", "RESULT-3")


def test_text_and_calls_in_several_items_are_one_turn(api, rig):
    tag = rig.tokenizer.get_added_vocab().get("<|python_tag|>")  # Llama's, between the two

    def turns(answer):
        api.ask(rig, api.user("ASK") + answer + api.results(("c1", "RESULT")), TOOLS)
        special = rig.tokenizer.backend_tokenizer.get_added_tokens_decoder()
        return [id for id in rig.ids if id in special and special[id].special and id != tag]

    call = api.answer("", "", [("c1", "show", {"path": "PATH"})])
    assert turns(call) == turns(api.answer("Hm.") + api.answer("", "TEXT") + call)
    assert_in_order(rig.prompt, "TEXT", "PATH", "RESULT")


@pytest.mark.parametrize("name", ["north", "stand-in"])
def test_call_ids_that_repeat_still_pair_with_their_results(api, rig):
    calls = [(id, "now", {}) for id in "ab"]
    turn = api.answer("", "", calls) + api.results(("a", "FIRST"), ("b", "SECOND"))
    api.ask(rig, api.user("ASK") + turn + turn, TOOLS)
    squeezed = "".join(rig.prompt.split())
    for number, result in enumerate(["FIRST", "SECOND"] * 2):
        assert f'"tool_call_id":"{number}","results":{{"0":{{"content":"{result}"' in squeezed


@pytest.mark.parametrize("arguments", ["", "null", '{"path": "cut', "[1]"])
def test_arguments_that_are_no_object_are_none(api, rig, arguments):
    api.ask(rig, after_a_call(api, "RESULT", {}), TOOLS)
    expected = rig.prompt
    api.ask(rig, after_a_call(api, "RESULT", arguments), TOOLS)
    assert rig.prompt == expected


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ('{"path": "a\nb"}', "a\nb"),
        (json.dumps('{"path": "a"}'), "a"),
        ('{"path": "a\\ud83d"}', "a?"),
    ],
    ids=["raw line break", "encoded twice", "half a character"],
)
def test_arguments_that_a_lenient_client_has_run_are_shown(api, rig, sent, meant):
    api.ask(rig, after_a_call(api, "RESULT", {"path": meant}), TOOLS)
    expected = rig.prompt
    api.ask(rig, after_a_call(api, "RESULT", sent), TOOLS)
    assert rig.prompt == expected


@pytest.mark.parametrize("reasoning", ["", "Hm."])
def test_an_answer_that_mentions_the_end_of_thinking_stays_whole(api, rig, reasoning):
    text = "It ends at `</think>`, and the answer follows."
    api.ask(rig, api.user("ASK") + api.answer(reasoning, text) + api.user("MORE"))
    assert text in rig.prompt


def test_null_and_empty_mean_the_default(api, rig):
    history = api.user("ASK") + api.answer("", "EARLIER") + api.user("MORE")
    api.ask(rig, history)
    expected = rig.prompt, rig.manager.asked.sampling_params
    nulls = "n temperature top_p seed logprobs tool_choice response_format text system thinking "
    nulls += "parallel_tool_calls reasoning metadata stop stop_sequences presence_penalty include"
    history = [each | {"name": None, "tool_calls": []} for each in history]
    empties = {"stop": [], "stop_sequences": [], "input_ids": [], "response_format": {}}
    for fields in (dict.fromkeys(nulls.split()), empties):
        api.ask(rig, history, [], **fields)
        assert (rig.prompt, rig.manager.asked.sampling_params) == expected


@pytest.mark.parametrize(
    "api", [Chat(False), Chat(True), Messages(False), Messages(True)], ids=repr
)
@pytest.mark.parametrize("prefill", ["The colour is", "Colour: \n"])
def test_a_prefill_is_continued_as_text(api, rig, prefill):
    rig.will_say(" blue.")
    said = api.ask(rig, api.user("ASK") + api.answer("", prefill), continue_final_message=True)
    assert (said.reasoning, said.text) == ("", " blue.")
    assert rig.prompt.endswith(prefill)
    assert not rig.manager.asked.require_reasoning


@pytest.mark.parametrize("name", SWITCHING)
def test_a_prefill_of_thinking_is_continued_as_thinking(rig, family):
    api = Messages(False)
    rig.will_say(family.writes(" more", "Done.").removeprefix("<think>\n"))
    said = api.ask(rig, api.user("ASK") + api.answer("Some"))
    assert (said.reasoning, said.text) == (" more", "Done.")
    assert rig.prompt.endswith(("<think>\nSome", "<|START_THINKING|>Some"))


def test_a_schema_is_rendered_as_sent_and_not_validated(api, rig, family):
    odd = {"type": "varchar", "pattern": r"^[\p{L}]+$"}
    schema = {"properties": {"tag": odd}, "$schema": "http://json-schema.org/draft-07/schema#"}
    api.ask(rig, api.user("ASK"), {"tag": schema})
    assert_in_order(rig.prompt, "About tag.", "varchar", "p{L}]+$")
    assert family.calls in ("xml", "llama") or dumps(schema) in rig.prompt
    assert "defer_loading" not in rig.prompt and "strict" not in rig.prompt
    assert not rig.manager.asked.sampling_params["structural_tag"]


@pytest.mark.parametrize("name", CALLING)
def test_a_deferred_tool_is_defined_where_it_is_found(api, rig, family):
    find = {"type": "object", "properties": {"depth": {"type": "integer"}}}
    tools = [api.tool("show", PATH), api.tool("find", find, defer_loading=True)]
    api.ask(rig, api.user("QUESTION"), {"show": PATH})
    top = rig.prompt.partition("QUESTION")[0]
    reference = {"type": "tool_reference", "tool_name": "find"}
    rig.will_say(family.writes("Hm.", "", [("find", {"depth": 3})]))
    reply = api.send(rig, after_a_call(api, [reference, reference]))
    assert "find is not available" in rig.prompt and reply.status_code == 200
    said = api.ask(rig, after_a_call(api, [reference, reference]), tools)
    assert rig.prompt.startswith(top)
    assert_in_order(rig.prompt, "ARGUMENT", "About find.", "depth", "defined above")
    assert said.parsed_calls == [("find", {"depth": 3})]


def test_deferred_tools_are_listed_if_nothing_can_search_for_them(api, rig):
    api.ask(rig, api.user("ASK"), [api.tool("find", PATH, defer_loading=True)])
    assert "About find." in rig.prompt


def test_a_hosted_tool_is_left_out_beside_others_and_refused_alone(api, rig):
    is_anthropic = isinstance(api, Messages)
    hosted = (
        {"type": "web_search_20250305", "name": "web_search"}
        if is_anthropic
        else {"type": "web_search"}
    )
    forced = {"type": "tool", "name": "web_search"} if is_anthropic else hosted
    both = [api.tool("show", PATH), hosted]
    api.ask(rig, api.user("ASK"), both)
    assert "About show." in rig.prompt and "web_search" not in rig.prompt
    for fields in [{"tools": [hosted]}, {"tools": both, "tool_choice": forced}]:
        reply = rig.post(api.route, api.defaults | {api.messages: api.user("ASK")} | fields)
        assert reply.status_code == 400
        assert "web_search" in reply.text and "cannot run" in reply.text


@pytest.mark.parametrize("stream", [False, True])
def test_hosted_items_in_the_history_become_text(rig, stream):
    api = Messages(stream)
    page = {"type": "web_search_result", "title": "TITLE", "encrypted_content": "SECRET"}
    blocks = [
        {"type": "redacted_thinking", "data": "SECRET"},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "QUERY"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [page]},
    ]
    api.ask(rig, api.user("ASK") + api.says("assistant", blocks) + api.user("MORE"))
    assert_in_order(rig.prompt, "ASK", "QUERY", "TITLE", "MORE")
    assert "SECRET" not in rig.prompt

    api = Responses(stream)
    items = [
        {"type": "web_search_call", "action": {"type": "search", "query": "QUERY"}},
        {"type": "image_generation_call", "result": "SECRET"},
        {"type": "local_shell_call_output", "output": "OUTPUT"},
        {"type": "tool_search_call", "call_id": "s", "arguments": {"query": "WIKI"}},
        {"type": "tool_search_output", "call_id": "s", "tools": []},
    ]
    api.ask(rig, api.user("ASK") + items, TOOLS)
    assert_in_order(rig.prompt, "ASK", "QUERY", NOTE, "OUTPUT", "WIKI", "No tools were found.")
    assert "SECRET" not in rig.prompt

    api.ask(rig, api.user("ASK") + items[:1] + api.answer("", "FOUND") + api.user("MORE"))
    assert '"QUERY"}}]\nFOUND' in rig.prompt


@pytest.mark.parametrize("name", CALLING)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("given_as", ["tools", "additional_tools", "tool_search_output"])
@pytest.mark.parametrize("written", ["mcp__wiki__page", "page"])
def test_a_call_into_a_namespace_comes_back_with_it(rig, family, stream, given_as, written):
    api, schema = Responses(stream), {"type": "object", "properties": {"n": {"type": "integer"}}}
    wiki = {"type": "namespace", "name": "mcp__wiki__", "description": "WIKI"}
    wiki["tools"] = [api.tool("page", schema)]
    search = {"type": "tool_search", "execution": "client", "parameters": PATH}
    history, tools = api.user("ASK"), [search]
    if given_as == "tools":
        tools.append(wiki)
    elif given_as == "additional_tools":
        history.insert(0, {"type": given_as, "role": "developer", "tools": [wiki]})
    else:
        rig.will_say(family.writes("Hm.", "", [("tool_search", {"path": "wiki"})]))
        *_, call = history = history + api.ask(rig, history, tools).history
        assert (call["type"], call["arguments"]) == ("tool_search_call", {"path": "wiki"})
        history.append({"type": given_as, "call_id": call["call_id"], "tools": [wiki]})

    rig.will_say(family.writes("Hm.", "", [(written, {"n": 3})]))
    said = api.ask(rig, history, tools)
    assert_in_order(rig.prompt, "mcp__wiki__page", "About page.", "WIKI")
    assert (said.history[-1]["namespace"], said.parsed_calls) == (
        "mcp__wiki__",
        [("page", {"n": 3})],
    )
    before = rig.prompt.count("mcp__wiki__page")
    api.ask(rig, history + said.history + api.results((said.ids[0], "RESULT")), tools)
    assert rig.prompt.count("mcp__wiki__page") == before + 1


@pytest.mark.parametrize("api", [Chat(False), Messages(False)], ids=repr)
def test_the_other_routes_refuse_a_namespace_rather_than_lose_it(api):
    wiki = {"type": "namespace", "name": "wiki", "tools": [api.tool("page", PATH)]}
    reply = api.send(rig_of("stand-in"), api.user("ASK"), [api.tool("show", PATH), wiki])
    assert reply.status_code == 400 and "namespace" in reply.text


HEADER = "x-anthropic-billing-header: cc_version=2.1.150.539; cc_entrypoint=cli; cch=1fdf3;"


@pytest.mark.parametrize(
    ("role", "given", "left"),
    [
        ("system", f"{HEADER}\nBe brief.", "Be brief."),
        ("system", f"Be brief.\r\n{HEADER}\r\nVery.", "Be brief.\r\nVery."),
        ("system", f"{HEADER}Be brief.", "Be brief."),
        ("system", f"Grep for {HEADER}", f"Grep for {HEADER}"),
        ("user", HEADER, HEADER),
    ],
)
def test_the_billing_header_goes_and_nothing_else(api, role, given, left):
    rig = rig_of("plain")
    api.ask(rig, api.says(role, given) + api.user("Hi"))
    assert rig.prompt.startswith(f"<|im_start|>{role}\n{left}<|im_end|>")


def test_a_failed_call_is_shown_as_one(rig):
    api = Messages(False)
    history = after_a_call(api, "No such file.")
    history[-1]["content"][0]["is_error"] = True
    api.ask(rig, history, TOOLS)
    assert "Error: No such file." in rig.prompt


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda api: {api.messages: []}, "empty"),
        (lambda api: {api.messages: [{"role": "robot", "content": "Hi"}]}, "role"),
        (lambda api: {api.messages: api.user(5)}, "content"),
        (lambda api: {"tools": [api.tool(5, PATH)]}, "name"),
        (lambda api: {"tools": [api.tool(f"t{n}", PATH) for n in range(2049)]}, "2048 tools"),
        (lambda api: {"temperature": "warm"}, "temperature"),
        (
            lambda api: {
                api.messages: after_a_call(api, "", json.dumps({"a": [0] * MAX_JSON_VALUES + [0]}))
            },
            "values",
        ),
    ],
)
def test_a_bad_request_is_refused_by_name(api, change, named):
    body = api.defaults | {api.messages: api.user("Hi"), "stream": api.stream} | change(api)
    reply = rig_of("stand-in").post(api.route, body)
    assert reply.status_code == 400
    assert named in reply.json()["error"]["message"]
