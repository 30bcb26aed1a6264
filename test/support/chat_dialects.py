"""One chat in the forms of the three APIs, and each API's reply read back into one form."""

import contextlib
import json
from dataclasses import dataclass, field

from support.chat_rig import events_of

PNG = "iVBORw0KGgoAAAANSUhEUg=="


@dataclass
class Said:
    reasoning: str
    text: str
    calls: list
    """Names with the text of their arguments."""
    ending: str
    """stop, calls, length or failed."""
    ids: list = field(compare=False)
    history: list = field(compare=False)
    """What a client sends back."""
    argument_pieces: int = field(default=0, compare=False)

    @property
    def parsed_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


class Dialect:
    def __init__(self, stream):
        self.stream = stream

    def __repr__(self):
        return type(self).__name__ + ("-streamed" if self.stream else "")

    def says(self, role, content):
        return [{"role": role, "content": content}]

    def user(self, content):
        return self.says("user", content)

    def text_part(self, text):
        return {"type": "text", "text": text}

    def send(self, server, history, tools=None, **fields):
        """`tools` is in the API's own form, or maps names to schemas."""
        offered = {
            "tools": [self.tool(*t) for t in tools.items()] if type(tools) is dict else tools
        }
        body = {"model": "any:name", "stream": self.stream, self.messages: history}
        return server.post(self.route, self.defaults | body | offered | fields)

    def ask(self, server, history, tools=None, **fields):
        reply = self.send(server, history, tools, **fields)
        assert reply.status_code == 200, reply.text
        return self.read_events(events_of(reply)) if self.stream else self.read(reply.json())


class Chat(Dialect):
    route, messages, limit, stop = "/v1/chat/completions", "messages", "max_tokens", "stop"
    defaults = {}  # noqa: RUF012
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}  # noqa: RUF012

    def tool(self, name, schema, **more):
        function = {"name": name, "description": f"About {name}.", "parameters": schema}
        return {"type": "function", "function": function | more}

    def file(self, media_type, data):
        return {"type": "file", "file": {"file_data": f"data:{media_type};base64,{data}"}}

    def effort(self, level):
        return {"reasoning_effort": level}

    def answer(self, reasoning="", text="", calls=()):
        """`calls` are ids, names and arguments."""
        made = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": _text(given)}}
            for id, name, given in calls
        ]
        message = {"content": text or None, "reasoning_content": reasoning or None}
        return [{"role": "assistant", "tool_calls": made} | message]

    def results(self, *pairs):
        return [{"role": "tool", "tool_call_id": id, "content": content} for id, content in pairs]

    def read(self, body, pieces=0):
        (choice,) = body["choices"]
        message, calls = choice["message"], choice["message"].get("tool_calls", [])
        endings = {"tool_calls": "calls", "abort": "failed"}
        return Said(
            message["reasoning_content"] or "",
            message["content"],
            [(call["function"]["name"], call["function"]["arguments"]) for call in calls],
            endings.get(choice["finish_reason"], choice["finish_reason"]),
            [call["id"] for call in calls],
            [message],
            pieces,
        )

    def read_events(self, events):
        choices = [choice for event in events for choice in event["choices"]]
        message = {"role": choices[0]["delta"]["role"], "tool_calls": []}
        for name in ("content", "reasoning_content"):
            message[name] = "".join(choice["delta"].get(name) or "" for choice in choices)
        pieces = [call for choice in choices for call in choice["delta"].get("tool_calls", ())]
        for piece in pieces:
            if piece["id"]:
                message["tool_calls"].append(piece)
            else:
                call = message["tool_calls"][piece["index"]]
                call["function"]["arguments"] += piece["function"]["arguments"]
        return self.read({"choices": [choices[-1] | {"message": message}]}, len(pieces))


class Responses(Dialect):
    route, messages, limit, stop = "/v1/responses", "input", "max_output_tokens", "stop"
    defaults = {"store": False}  # noqa: RUF012
    image = {"type": "input_image", "image_url": f"data:image/png;base64,{PNG}"}  # noqa: RUF012

    def text_part(self, text):
        return {"type": "input_text", "text": text}

    def tool(self, name, schema, **more):
        return {"type": "function"} | Chat.tool(self, name, schema, **more)["function"]

    def file(self, media_type, data):
        return {"type": "input_file", "file_data": f"data:{media_type};base64,{data}"}

    def effort(self, level):
        return {"reasoning": {"effort": level}}

    def answer(self, reasoning="", text="", calls=()):
        thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": reasoning}]}
        return [
            *[thought] * bool(reasoning),
            *self.says("assistant", [{"type": "output_text", "text": text}]) * bool(text),
            *(
                {"type": "function_call", "call_id": id, "name": name, "arguments": _text(given)}
                for id, name, given in calls
            ),
        ]

    def results(self, *pairs):
        return [{"type": "function_call_output", "call_id": id, "output": out} for id, out in pairs]

    def read(self, body, pieces=0):
        def joined(kind):
            return "".join(p["text"] for i in output if i["type"] == kind for p in i["content"])

        output = body["output"]
        calls = [item for item in output if item["type"] == "function_call"]
        runs = calls and all(call["status"] == "completed" for call in calls)
        endings = {"completed": "calls" if runs else "stop", "incomplete": "length"}
        return Said(
            joined("reasoning"),
            joined("message"),
            [(call["name"], call["arguments"]) for call in calls],
            endings.get(body["status"], body["status"]),
            [call["call_id"] for call in calls],
            output,
            pieces,
        )

    def read_events(self, events):
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        response = events[-1]["response"]
        assert events[-1]["type"] == f"response.{response['status']}"
        done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        assert done == response["output"]
        deltas = [event for event in events if "delta" in event]
        for index, item in enumerate(done):
            streamed = "".join(each["delta"] for each in deltas if each["output_index"] == index)
            if item["type"] != "tool_search_call":
                whole = item.get("arguments") or item.get("input") or item["content"][0]["text"]
                assert streamed == whole
        return self.read(response, sum("arguments" in each["type"] for each in deltas))


class Messages(Dialect):
    route, messages, limit, stop = "/v1/messages", "messages", "max_tokens", "stop_sequences"
    defaults = {"max_tokens": 30_000}  # noqa: RUF012
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}  # noqa: RUF012

    def tool(self, name, schema, **more):
        return {"name": name, "description": f"About {name}.", "input_schema": schema} | more

    def file(self, media_type, data):
        source = {"type": "base64", "media_type": media_type, "data": data}
        return {"type": "document", "source": source}

    def effort(self, level):
        if level == "none":
            return {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}
        return {"thinking": {"type": "adaptive"}, "output_config": {"effort": level}}

    def answer(self, reasoning="", text="", calls=()):
        blocks = [
            *[{"type": "thinking", "thinking": reasoning}] * bool(reasoning),
            *[self.text_part(text)] * bool(text),
            *({"type": "tool_use", "id": id, "name": n, "input": given} for id, n, given in calls),
        ]
        return self.says("assistant", blocks)

    def results(self, *pairs):
        return self.user(
            [{"type": "tool_result", "tool_use_id": i, "content": c} for i, c in pairs]
        )

    def read(self, body, arguments=None, pieces=0):
        blocks = body["content"]
        calls = [block for block in blocks if block["type"] == "tool_use"]
        arguments = arguments or [json.dumps(call["input"]) for call in calls]
        endings = {"tool_use": "calls", "max_tokens": "length"}
        return Said(
            "".join(block.get("thinking", "") for block in blocks),
            "".join(block.get("text", "") for block in blocks),
            [(call["name"], text) for call, text in zip(calls, arguments, strict=True)],
            endings.get(body["stop_reason"], "stop"),
            [call["id"] for call in calls],
            self.says("assistant", blocks),
            pieces,
        )

    def read_events(self, events):
        assert [events[0]["type"], events[-1]["type"]] == ["message_start", "message_stop"]
        blocks = [event["content_block"] for event in events if "content_block" in event]
        deltas = [event for event in events if event["type"] == "content_block_delta"]
        for event in deltas:
            (name,) = event["delta"].keys() - {"type"}
            block = blocks[event["index"]]
            block[name] = block.get(name, "") + event["delta"][name]
        calls = [block for block in blocks if block["type"] == "tool_use"]
        arguments = [call.pop("partial_json") for call in calls]
        for call, text in zip(calls, arguments, strict=True):
            with contextlib.suppress(json.JSONDecodeError):
                call["input"] = json.loads(text)
        pieces = sum("partial_json" in event["delta"] for event in deltas)
        return self.read(events[-2]["delta"] | {"content": blocks}, arguments, pieces)


def _text(arguments):
    return json.dumps(arguments) if isinstance(arguments, dict) else arguments


DIALECTS = [kind(stream) for kind in (Chat, Responses, Messages) for stream in (False, True)]
