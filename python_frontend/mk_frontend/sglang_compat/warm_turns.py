"""Makes a chat's way from messages to ids cheap when an earlier turn has been this way.

Every chat route goes through SGLang's `serving_chat`, which has no hooks for these steps, so
`install` replaces them in that module.
"""

import contextlib
import copy
import functools
import hashlib
import itertools
import operator
import re
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from jinja2 import TemplateError
from jsonschema import Draft202012Validator
from sglang.srt.entrypoints.openai import serving_chat
from sglang.srt.entrypoints.openai.parallel_prompt_encode import encode_prompt_segments

from mk_frontend.chat.north import template as north_template
from mk_frontend.http.refusals import check_text_length

REMEMBERED_SCHEMAS = 4096
SYSTEM_ROLES = ("system", "developer")
# Only the fields go, since some proxies join the rest of the prompt to the same line.
BILLING_HEADER = re.compile(r"^x-anthropic-billing-header:(?: *[\w-]+=[^;\s]*;?)* *\r?\n?", re.M)

_Chat = serving_chat.OpenAIServingChat
_process_messages = _Chat._process_messages
_render_and_encode = _Chat._render_and_encode_chat_template
_valid_schemas: set[bytes] = set()


class ChatIds(list[int]):
    system_tokens = 0
    """How many of them another conversation with this system prompt and these tools shares."""


def install(tokenizer: Any) -> None:
    _Chat._process_messages = _process_without_billing_header
    _Chat._render_and_encode_chat_template = _chat_to_ids
    serving_chat.parallel_prompt_encode = encode
    serving_chat.Draft202012Validator = SimpleNamespace(check_schema=check_schema)
    # SGLang twice copies a fresh dump of all the messages, which it then never reads again.
    serving_chat.copy = SimpleNamespace(copy=copy.copy, deepcopy=lambda messages: messages)
    encode(tokenizer, "", {})  # The first call studies the tokenizer.


def encode(tokenizer: Any, text: str, options: Mapping[str, Any]) -> list[int]:
    """The same as `tokenizer.encode(text, **options)`.

    SGLang remembers the ids of the text between added tokens, for the last million tokens. It
    cuts only where that cannot change the ids, and else encodes the whole text.
    """
    check_text_length(len(text))
    return encode_prompt_segments(tokenizer, _splitter(tokenizer)(text), options)


@functools.lru_cache(maxsize=1)
def _splitter(tokenizer: Any) -> Callable[[str], list[str]]:
    added = {token.content for token in getattr(tokenizer, "added_tokens_decoder", {}).values()}
    markers = sorted(filter(None, added), key=len, reverse=True)
    if not markers:
        return lambda text: [text]
    return re.compile(f"({'|'.join(map(re.escape, markers))})").split


def check_schema(schema: object) -> None:
    """An agent sends the same tools with each turn, and checking one takes over a millisecond."""
    digest = hashlib.blake2b(repr(schema).encode(), digest_size=16).digest()
    if digest not in _valid_schemas:
        Draft202012Validator.check_schema(schema)
        if len(_valid_schemas) >= REMEMBERED_SCHEMAS:
            _valid_schemas.clear()
        _valid_schemas.add(digest)


def strip_billing_header(messages: list[Any]) -> list[Any]:
    """Claude Code changes this line in each request, so nothing after it would be cached."""
    kept = []
    for message in messages:
        if message.role in SYSTEM_ROLES and message.content:
            message.content = _without_header(message.content)
            if not message.content and len(messages) > 1:
                continue
        kept.append(message)
    return kept


def _without_header(content: Any) -> Any:
    if isinstance(content, str):
        return BILLING_HEADER.sub("", content)
    parts = []
    for part in content:
        if part.type == "text" and part.text:
            part.text = BILLING_HEADER.sub("", part.text)
            if not part.text:
                continue
        parts.append(part)
    return parts


def _process_without_billing_header(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    request.messages = strip_billing_header(request.messages)
    return _process_messages(self, request, *args, **kwargs)


def _chat_to_ids(self: Any, messages: Any, *, template_kwargs: Any, **kwargs: Any) -> Any:
    template = template_kwargs.get("chat_template", self.tokenizer_manager.tokenizer.chat_template)

    def render(chat: list[Any]) -> Any:
        variables = template_kwargs | north_template.shortcut(template, chat)
        return _render_and_encode(self, chat, template_kwargs=variables, **kwargs)

    plain_ids, text = render(messages)
    ids = ChatIds(plain_ids)
    system = itertools.takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages)
    # A template may refuse this made-up chat, and the request is none the worse for that.
    with contextlib.suppress(TemplateError, TypeError):
        other, _ = render([*system, {"role": "user", "content": "?"}])
        ids.system_tokens = sum(itertools.takewhile(bool, map(operator.eq, ids, other)))
    return ids, text
