"""/tokenize for a prompt, and /detokenize, without SGLang's work on the event loop."""

from http import HTTPStatus
from typing import Any

import msgspec
from fastapi.responses import Response
from sglang.srt.entrypoints import http_server
from sglang.srt.entrypoints.openai.protocol import DetokenizeRequest
from sglang.srt.utils.json_response import orjson_response

from mk_frontend import tokenizer as tokens
from mk_frontend.http.offload import offload
from mk_frontend.http.refusals import check_text_size, error_response
from mk_frontend.http.validation import pack_ids


class _Prompt(msgspec.Struct):
    prompt: str | list[str]
    add_special_tokens: bool = True


async def tokenize(body: dict[str, Any]) -> Response:
    """The ids of a prompt, or of several. Raises ValueError."""
    manager, asked = _manager(), msgspec.convert(body, _Prompt, strict=False)
    texts = asked.prompt if isinstance(asked.prompt, list) else [asked.prompt]
    size = check_text_size(*texts) + len(texts)
    ids = await offload(size, tokens.encode, manager.tokenizer, texts, asked.add_special_tokens)
    answer: dict[str, Any] = {"tokens": ids, "count": list(map(len, ids))}
    if isinstance(asked.prompt, str):
        answer = {name: value[0] for name, value in answer.items()}
    answer["max_model_len"] = tokens.max_length(manager.tokenizer, manager.context_len)
    return orjson_response(answer)


async def detokenize(body: DetokenizeRequest) -> Response:
    """The text of token ids, or of several lists of them."""
    is_batch = bool(body.tokens) and isinstance(body.tokens[0], list)
    rows = body.tokens if is_batch else [body.tokens]

    def decode(manager: Any) -> list[str]:
        for ids in rows:
            pack_ids("tokens", ids, manager.model_config.vocab_size)
        return tokens.decode(manager.tokenizer, rows, body.skip_special_tokens)

    try:
        texts = await offload(sum(map(len, rows)), decode, _manager())
    except ValueError as error:
        return error_response("/detokenize", HTTPStatus.BAD_REQUEST, str(error))
    return orjson_response({"text": texts if is_batch else texts[0]})


def _manager() -> Any:
    manager = http_server.get_global_state().tokenizer_manager
    if manager.tokenizer is None:
        raise ValueError("This route needs the tokenizer, which --skip-tokenizer-init leaves out.")
    return manager
