"""The largest request within each limit of docs/limits.md, and some that lie far beyond one."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from benchmark.conversations import Json
from mk_frontend import limits
from mk_frontend.messages import MAX_SCORED_TOKENS, MAX_TOP_LOGPROBS

CHAT = "/v1/chat/completions"
RID = "large-request"
LOGPROBS_A_TOKEN = 1 + MAX_TOP_LOGPROBS + MAX_SCORED_TOKENS
EMOJI = "\N{GRINNING FACE}"


@dataclass(frozen=True)
class Case:
    name: str
    route: str
    write: Callable[[], Json | bytes]
    status: int = 200
    is_aborted: bool = False
    """The model would take minutes over it, so it is aborted once the scheduler has it."""

    def body(self) -> bytes:
        body = self.write()
        return body if isinstance(body, bytes) else json.dumps(body, ensure_ascii=False).encode()


def cases(server: Json) -> list[Case]:
    """For the server that gave this /server_info."""
    return [*_bodies(server), *_batches(server), *_sampling(server), *_chats(server)]


def tool(index: int) -> Json:
    parameters = {"type": "object", "properties": {f"p{index}": {"type": "string"}}}
    return {"type": "function", "function": {"name": f"t{index}", "parameters": parameters}}


def _generate(sampling: Json | None = None, **fields: object) -> Json:
    body = {
        "rid": RID,
        "sampling_params": {"max_new_tokens": 1, "temperature": 0} | (sampling or {}),
    }
    return body | ({} if "text" in fields else {"input_ids": [5]}) | fields


def _filled(opening: bytes, item: bytes, closing: bytes) -> bytes:
    room = limits.MAX_BODY_BYTES - len(opening + closing)
    return opening + item * (room // len(item)) + closing


def _bodies(server: Json) -> list[Case]:
    values, text = limits.MAX_JSON_VALUES - 20, limits.MAX_TEXT_BYTES
    short = json.dumps(_generate()).encode()[:-1]
    ids = [server["vocab_size"] - 1]

    def ignored(value: object) -> Json:
        return _generate({"custom_params": {"ignored": value}})

    return [
        Case("Body: one string", "/generate", lambda: _filled(short + b', "x": "', b"a", b'"}')),
        Case("Body: empty lists", "/generate", lambda: _filled(b'{"x": [', b"[],", b"0]}"), 400),
        Case("JSON values", "/generate", lambda: ignored({str(n): [] for n in range(values)})),
        Case("JSON values, all wrong", "/generate", lambda: _generate(text=[0] * values), 400),
        Case("Text: words", "/generate", lambda: _generate(text="a b " * (text // 4)), 400),
        Case("Text: emoji", "/generate", lambda: _generate(text=EMOJI * (text // 4)), 400),
        Case("Text: 1.2 million emoji", "/generate", lambda: _generate(text=EMOJI * 1200000), 400),
        Case("Text to tokenise", "/tokenize", lambda: {"prompt": EMOJI * (text // 4)}),
        Case("Ids to detokenise", "/detokenize", lambda: {"tokens": ids * limits.MAX_TOKEN_IDS}),
    ]


def _batches(server: Json) -> list[Case]:
    context, token = server["context_length"], [server["vocab_size"] - 1]
    most = min(limits.MAX_SEQUENCES, server["max_queued_requests"])

    def prompt(tokens: int) -> list[int]:
        return token * min(tokens, context - 1)

    bodies: dict[str, Callable[[], Json]] = {
        "A prompt that fills the context": lambda: _generate(input_ids=prompt(context)),
        "Token ids, in a full batch": lambda: _generate(
            input_ids=[prompt(limits.MAX_TOKEN_IDS // most)] * most
        ),
        "Prompt tokens, by n": lambda: _generate(
            {"n": most}, input_ids=prompt(limits.MAX_PROMPT_TOKENS // most)
        ),
    }
    return [Case(name, "/generate", write, is_aborted=True) for name, write in bodies.items()]


def _sampling(server: Json) -> list[Case]:
    logprobs: Json = {
        "return_logprob": True,
        "return_text_in_logprobs": True,
        "top_logprobs_num": MAX_TOP_LOGPROBS,
        "token_ids_logprob": list(range(MAX_SCORED_TOKENS)),
    }
    scored = [5] * min(limits.MAX_PROMPT_LOGPROBS // LOGPROBS_A_TOKEN, server["context_length"] - 1)
    n = max(1, server["max_running_requests"] - 1)
    long = {"n": n, "max_new_tokens": limits.MAX_LOGPROBS // LOGPROBS_A_TOKEN // n}
    biases = range(min(limits.MAX_BIASES, server["vocab_size"]))
    schema = {"type": "boolean", "description": "a" * (limits.MAX_GRAMMAR_CHARACTERS - 50)}
    stops = {
        "stop": [f"{index:a>{limits.MAX_STOP_LENGTH}}" for index in range(32)],
        "stop_regex": [f"{index}[a-z]{{150}}" + r"\w" * 120 for index in range(32)],
    }
    bodies: dict[str, Callable[[], Json]] = {
        "Prompt logprobs": lambda: _generate(input_ids=scored, logprob_start_len=0, **logprobs),
        "Logprobs": lambda: _generate(long | {"ignore_eos": True}, **logprobs),
        "logit_bias": lambda: _generate({"logit_bias": dict.fromkeys(biases, 1.5)}),
        "A grammar": lambda: _generate({"json_schema": json.dumps(schema)}),
        "Stop strings and regexes": lambda: _generate(stops),
    }
    return [Case(name, "/generate", write) for name, write in bodies.items()]


def _chats(server: Json) -> list[Case]:
    def chat(content: str = "Hi", turns: int = 1, **fields: object) -> Json:
        messages = [{"role": "user", "content": content}] * turns
        model = server["served_model_name"]
        return {"model": model, "rid": RID, "messages": messages, "max_tokens": 1} | fields

    n = max(1, server["max_running_requests"] - 1)
    tokens = limits.MAX_LOGPROBS // 21 if server["device"] == "cuda" else 4800
    long: Json = {"n": n, "max_tokens": tokens // n, "ignore_eos": True, "temperature": 0}
    emoji, turns = EMOJI * (limits.MAX_TEXT_BYTES // 4 - 1000), limits.MAX_JSON_VALUES // 3 - 10
    tools = range(limits.MAX_TOOLS)
    return [
        Case("Chat: text", CHAT, lambda: chat(emoji), 400),
        Case("Chat: messages", CHAT, lambda: chat(turns=turns), 400),
        Case("Chat: tools", CHAT, lambda: chat(tools=list(map(tool, tools))), is_aborted=True),
        Case("Chat: logprobs", CHAT, lambda: chat(logprobs=True, top_logprobs=20, **long)),
    ]
