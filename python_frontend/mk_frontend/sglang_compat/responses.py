"""Corrects `/v1/responses`, where SGLang stops two tokens early."""

import functools
from typing import Any

from sglang.srt.entrypoints.openai.protocol import ResponsesRequest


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
