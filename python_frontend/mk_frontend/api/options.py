"""The options of a request, on any route, in the terms of SGLang's chat request."""

import uuid
from collections.abc import Mapping
from typing import Any, TypeAlias

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, PDRoutingFields
from sglang.srt.managers.io_struct import GenerateReqInput

from mk_frontend.chat.conversation import Json
from mk_frontend.http.bodies import VALIDATOR_TRIPS, name_the_culprit
from mk_frontend.limits import MAX_NAME_LENGTH

Options: TypeAlias = ChatCompletionRequest
"""Without messages and tools, which pydantic would check slowly and too strictly."""

ROUTING_FIELDS = tuple(PDRoutingFields.model_fields)
# These go to the manager as they are. It refuses by name those that we do not support.
_PASSED_ON = (
    *ROUTING_FIELDS, "cache_salt", "custom_logit_processor", "extra_key", "images_config",
    "lora_path", "max_dynamic_patch", "mm_processor_kwargs", "priority", "return_hidden_states",
    "return_routed_experts", "return_sampling_mask", "routed_experts_start_len",
    "sampling_logprobs_mode", "session_id", "stream", "use_audio_in_video", "video_config",
)  # fmt: skip
_UNSET: tuple[object, ...] = (None, [], {})
_NOT_OPTIONS = ("messages", "tools", "tool_choice")


def read_options(fields: Json) -> Options:
    given = {k: v for k, v in fields.items() if v not in _UNSET and k not in _NOT_OPTIONS}
    try:
        options = _validate(given)
    except ValidationError as error:
        errors = [each | {"loc": ("body", *each["loc"])} for each in error.errors()]
        raise RequestValidationError(errors) from None
    except VALIDATOR_TRIPS:
        raise ValueError(name_the_culprit(_validate, given)) from None
    if len(options.model) > MAX_NAME_LENGTH:  # Each event of a stream repeats it.
        raise ValueError(f"model may have at most {MAX_NAME_LENGTH} characters.")
    options.rid = uuid.uuid4().hex if options.rid is None else options.rid
    wants_schema = getattr(options.response_format, "type", "") == "json_schema"
    if wants_schema and answer_schema(options) is None:
        raise ValueError("A response_format of type json_schema needs a schema.")
    return options


def answer_schema(options: Options) -> Json | None:
    """Empty for any JSON object, and None if the answer need not be JSON."""
    wanted = options.response_format
    if wanted is None or wanted.type != "json_schema":
        return {} if wanted and wanted.type == "json_object" else None
    return wanted.json_schema and wanted.json_schema.schema_


def to_generate(options: Options, defaults: Mapping[str, Any], **fields: Any) -> GenerateReqInput:
    """`defaults` are for the sampling parameters that the client left out, and
    `fields` those of the result, such as its prompt."""
    flat = options.return_flat_raw_output_top_logprobs
    if flat and not options.return_meta_info:
        raise ValueError("return_flat_raw_output_top_logprobs requires return_meta_info.")
    sampling = options.to_sampling_params(options.stop, {})
    for name, value in defaults.items():
        option = "min_tokens" if name == "min_new_tokens" else name
        is_unset = option in Options.model_fields and option not in options.model_fields_set
        if is_unset or sampling.get(name) is None:
            sampling[name] = value
    return GenerateReqInput(
        rid=options.rid,
        sampling_params=sampling,
        return_logprob=options.logprobs,
        top_logprobs_num=options.top_logprobs or 0,
        return_text_in_logprobs=options.return_meta_info,
        return_flat_raw_output_top_logprobs=flat,
        return_flat_raw_top_logprobs_b64=flat and options.return_flat_raw_top_logprobs_b64,
        **{name: getattr(options, name) for name in _PASSED_ON},
        **fields,
    )


def _validate(given: Json) -> Options:
    return Options.model_validate(given | {"messages": []})
