"""Corrects `/v1/responses`, where SGLang stops two tokens early and logs a refusal as a fault."""

import functools
import logging
from typing import Any

from sglang.srt.entrypoints.openai import serving_responses
from sglang.srt.entrypoints.openai.protocol import ResponsesRequest

from mk_frontend.refusals import is_refusal


@functools.cache
def install() -> None:
    with_headroom = ResponsesRequest.to_sampling_params

    def to_sampling_params(request: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        sampling: dict[str, Any] = with_headroom(request, *args, **kwargs)
        if (limit := request.max_output_tokens) is None:
            return sampling
        if limit < 1:
            raise ValueError(f"max_output_tokens must be at least 1, not {limit}.")
        return sampling | {"max_new_tokens": limit}

    ResponsesRequest.to_sampling_params = to_sampling_params
    serving_responses.logger.addFilter(_is_worth_logging)


def _is_worth_logging(line: logging.LogRecord) -> bool:
    return not (line.exc_info and is_refusal(line.exc_info[1]))
