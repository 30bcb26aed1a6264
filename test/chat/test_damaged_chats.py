"""Whatever stands in a chat's messages and tools, the request is served or refused."""

import copy
import json
import random

import pytest

from support.odd_requests import JUNK, places

SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "default": "b"}}}


def rich_body(api):
    parts = [
        api.text_part("Hi"),
        api.image,
        api.file("text/plain", "SGk="),
        {"type": "tool_reference", "tool_name": "later"},
        {"type": "search_result", "source": "a", "title": "b", "content": [api.text_part("c")]},
        {"type": "web_search_tool_result", "content": [{"type": "web_search_result", "url": "a"}]},
    ]
    history = api.says("developer", "Rule") + api.user(parts)
    history += api.answer("Hm.", "So.", [("c", "now", {"a": "b"})]) + api.results(("c", parts))
    tools = [api.tool("now", SCHEMA, strict=True), api.tool("later", SCHEMA, defer_loading=True)]
    if api.route == "/v1/responses":
        space = {"type": "namespace", "name": "n", "description": "d", "tools": [tools[0]]}
        tools.append({"type": "custom", "name": "c", "format": {"type": "grammar", "syntax": "s"}})
        history += [
            {"type": "tool_search_output", "call_id": "s", "tools": [space]},
            {"type": "web_search_call", "action": {"type": "search"}},
            {"type": "reasoning", "encrypted_content": "a.AAAA"},
        ]
    body = {api.messages: history, "tools": tools, "tool_choice": {"type": "auto"}}
    variables = {"enable_thinking": True, "reasoning_effort": "high"}
    return json.dumps(body | api.effort("low") | {"chat_template_kwargs": variables})


@pytest.mark.parametrize("name", ["stand-in", "qwen3.8"])
def test_a_damaged_chat_never_fails(api, rig, name):
    rng, whole, statuses = random.Random(f"{api} {name}"), rich_body(api), set()
    for _ in range(60):
        body = json.loads(whole)
        holder, key = rng.choice(list(places(body)))
        holder[key] = copy.deepcopy(rng.choice(JUNK))
        reply = rig.post(api.route, api.defaults | body | {"stream": api.stream})
        assert '"error":{' not in reply.text or reply.status_code == 400, (key, holder[key])
        statuses.add(reply.status_code)
    assert statuses == {200, 400}
