"""The APIs in process, before a manager that recites what a test wrote down."""

import asyncio
import functools
import json
from types import SimpleNamespace

from fastapi import FastAPI

from mk_frontend.api.routes import Api
from mk_frontend.chat.parser_choice import parsers_for
from mk_frontend.http import bodies
from support.chat_families import FAMILIES

SETTINGS = {
    "default_chat_template_kwargs": None,
    "enable_cache_report": True,
    "enable_response_store": True,
    "preferred_sampling_params": None,
    "stream_response_default_include_usage": False,
}


class RecitingManager:
    served_model_name = "served"
    context_len = 10**6
    incremental_streaming_output = False
    request_logger = SimpleNamespace(log_requests=False)

    def __init__(self, tokenizer, settings):
        self.tokenizer = tokenizer
        self.server_args = SimpleNamespace(
            **SETTINGS | parsers_for(tokenizer.chat_template or "") | settings
        )
        self.model_config = SimpleNamespace(get_default_sampling_params=dict)
        self.output, self.tokens_a_step, self.finish = "", 1, None

    def config_value(self, name):
        return getattr(self.server_args, name)

    def create_abort_task(self, asked):
        return None

    async def generate_request(self, asked, http):
        self.asked, backend = asked, self.tokenizer.backend_tokenizer
        sampling = asked.sampling_params
        prompt = asked.input_ids or backend.encode(asked.text).ids
        text, finish = self.output, self.finish or {"type": "stop", "matched": 0}
        for stop in sampling["stop"] or ():
            if stop in text:
                text, finish = text.partition(stop)[0], {"type": "stop", "matched": stop}
        ids = backend.encode(text).ids
        if sampling["max_new_tokens"] is not None and len(ids) >= sampling["max_new_tokens"]:
            ids, finish = ids[: sampling["max_new_tokens"]], {"type": "length"}
        steps = range(1, len(ids), self.tokens_a_step) if asked.stream else ()
        for count, ending in [*((count, None) for count in steps), (len(ids), finish)]:
            meta = {"id": asked.rid, "finish_reason": ending, "weight_version": "default"}
            meta |= {"prompt_tokens": len(prompt), "completion_tokens": count}
            if asked.return_logprob:
                for side, scored in [("input", prompt), ("output", ids[:count])]:
                    meta[f"{side}_token_logprobs"] = [(-0.5, id, None) for id in scored]
                    row = [(-1.0 * id, id, None) for id in range(asked.top_logprobs_num)]
                    meta[f"{side}_top_logprobs"] = [row] * len(scored)
            so_far = backend.decode(ids[:count], sampling["skip_special_tokens"])
            output = {"text": so_far if ending else so_far.rstrip("\ufffd"), "meta_info": meta}
            yield output | {"output_ids": ids[:count], "prompt_token_ids": prompt}


class Rig:
    def __init__(self, tokenizer, template_name=None, escapes=True, **settings):
        self.tokenizer = tokenizer
        self.manager = RecitingManager(tokenizer, settings)
        self.app = FastAPI()
        bodies.install_error_handlers(self.app)
        Api(self.manager, template_name, escapes).install(self.app)

    def will_say(self, output, tokens_a_step=7, finish=None):
        self.manager.output, self.manager.tokens_a_step = output, tokens_a_step
        self.manager.finish = finish

    @property
    def ids(self):
        return self.manager.asked.input_ids

    @property
    def prompt(self):
        return self.tokenizer.backend_tokenizer.decode(self.ids, skip_special_tokens=False)

    def post(self, route, body):
        return _loop().run_until_complete(self.send(route, json.dumps(body).encode()))

    async def send(self, route, data):
        unread, sent = [{"type": "http.request", "body": data}], []

        async def receive():
            return unread.pop() if unread else await asyncio.Future()

        async def send(message):
            sent.append(message)

        scope = {"type": "http", "method": "POST", "path": route, "query_string": b""}
        await self.app(scope | {"headers": [(b"content-type", b"application/json")]}, receive, send)
        return Reply(sent[0]["status"], b"".join(each["body"] for each in sent[1:]))


class Reply:
    def __init__(self, status_code, content):
        self.status_code, self.content = status_code, content

    @property
    def text(self):
        return self.content.decode()

    def json(self):
        return json.loads(self.content)


def events_of(reply):
    lines = reply.content.split(b"\n")
    return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]


@functools.cache
def rig_of(family):
    return Rig(FAMILIES[family].tokenizer())


_loop = functools.cache(asyncio.new_event_loop)
