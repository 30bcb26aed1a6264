"""Checks requests. Each check raises a ValueError that names the field, and the client gets 400.

Not every value has passed a JSON schema: `Engine` has none, and templates can set parameters.
SGLang checks the ranges that are not checked here.
Fields are refused unless they are listed here, so that none is ever ignored.
"""

import dataclasses
import math
import reprlib
from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
from sglang.srt.constants import HEALTH_CHECK_RID_PREFIX
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.sampling.sampling_params import MAX_STOP_REGEX_COUNT, MAX_STOP_REGEX_LEN

from mk_frontend import limits
from mk_frontend.http.parsing import check_items
from mk_frontend.messages import MAX_SCORED_TOKENS, MAX_STOP_TOKENS, MAX_TOP_LOGPROBS
from mk_frontend.patterns import check_patterns

PER_PROMPT_FIELDS = frozenset({
    "cache_salt", "extra_key", "logprob_start_len", "return_logprob", "rid", "sampling_params",
    "top_logprobs_num",
})  # fmt: skip

# Apart from the prompt, these further fields concern only the HTTP process.
SERVED_FIELDS = PER_PROMPT_FIELDS | {
    "text", "input_ids", "stream", "background", "conversation_id", "custom_labels",
    "data_parallel_rank", "external_trace_header", "log_metrics", "no_logs", "received_time",
    "require_reasoning", "return_flat_raw_output_top_logprobs", "return_flat_raw_top_logprobs",
    "return_flat_raw_top_logprobs_b64", "return_prompt_token_ids", "return_text_in_logprobs",
    "routed_dp_rank", "routing_key", "session_id", "token_ids_logprob",
}  # fmt: skip

SAMPLING_TYPES: dict[str, Any] = {
    **dict.fromkeys(["max_new_tokens", "min_new_tokens", "n", "sampling_seed", "top_k"], int),
    **dict.fromkeys(["frequency_penalty", "presence_penalty", "repetition_penalty"], float),
    **dict.fromkeys(["min_p", "temperature", "top_p"], float),
    **dict.fromkeys(["ignore_eos", "no_stop_trim", "skip_special_tokens"], bool),
    **dict.fromkeys(["ebnf_full_assistant", "spaces_between_special_tokens"], bool),
    **dict.fromkeys(["stop", "stop_regex"], str | list[str]),
    **dict.fromkeys(limits.GRAMMAR_PARAMETERS, str),
    "custom_params": dict,
    "logit_bias": dict[Any, float],
    "stop_token_ids": list[int],
}

SLOW_TO_CHECK = ("logit_bias", "stop_regex")

# Any other parameter may be given only with a value that switches it off: one of these, or else
# null, 0 or empty.
NEUTRAL_SAMPLING = {"beam_width": 1, "stream_interval": 1}

UNSERVED_FIELDS = sorted({f.name for f in dataclasses.fields(GenerateReqInput)} - SERVED_FIELDS)


def check_generate_body(body: dict[str, Any]) -> None:
    """Comes before pydantic, which would take seconds to describe each item of a wrong list."""
    _check_served(body)
    for name, value in body.items():
        if name in SERVED_FIELDS and name != "input_ids" and isinstance(value, list):
            if len(value) > limits.MAX_SEQUENCES:
                raise ValueError(f"{name} may have at most {limits.MAX_SEQUENCES} entries.")
            if name == "token_ids_logprob":
                check_items(name, value, int | list[int] | None, "token ids")


def _check_served(fields: Mapping[str, Any]) -> None:
    for name in UNSERVED_FIELDS:
        if fields.get(name):
            raise _unsupported(name)


def is_slow_to_check(request: Any) -> bool:
    sampling = request.sampling_params or {}
    if not isinstance(sampling, dict):
        return True
    return len(sampling) > len(SAMPLING_TYPES) or any(map(sampling.get, SLOW_TO_CHECK))


def check_request(request: Any) -> int:
    """Check a `GenerateReqInput` as it arrived, not yet tokenised. Returns its sequences."""
    _check_served(vars(request))
    if (request.text is None) == (request.input_ids is None):
        raise ValueError("Give the prompt as either text or input_ids.")

    prompts = request.input_ids if request.text is None else request.text
    if prompts == []:
        raise ValueError(f"{'input_ids' if request.text is None else 'text'} is empty.")
    if request.text is not None:
        _check_type("text", request.text, str | list[str])
    batched = isinstance(prompts, list) and isinstance(prompts[0], str | list)
    for name in sorted(PER_PROMPT_FIELDS):
        value = getattr(request, name)
        if isinstance(value, list) and not (batched and len(value) == len(prompts)):
            raise ValueError(f"{name} may be a list only with an entry for each prompt of a batch.")
    scored = request.token_ids_logprob
    is_nested = isinstance(scored, list) and scored and isinstance(scored[0], list)
    if is_nested and not (batched and len(scored) == len(prompts)):
        raise ValueError("token_ids_logprob may hold lists only with one for each prompt.")
    for name in ("rid", "cache_salt", "extra_key"):
        _check_names(name, getattr(request, name))
    if not all(rid is None or (rid and rid.isprintable()) for rid in _each(request.rid)):
        raise ValueError("rid must be printable, and not empty.")

    samplings = _each(request.sampling_params or {})
    for sampling in samplings:
        if sampling.get("n") is None:
            sampling["n"] = 1  # SGLang takes null for the default everywhere else.
        _check_sampling(sampling)
    patterns = {each for sampling in samplings for each in _each(sampling.get("stop_regex") or [])}
    check_patterns(sorted(patterns), limits.MAX_STOP_REGEX_SIZE)
    return (len(prompts) if batched else 1) * max(sampling["n"] for sampling in samplings)


def check_client_request(request: Any, sequences: int, most_open: int) -> None:
    """What holds only over HTTP: a program may give its own `Engine` a batch of any size."""
    if sequences > (most := min(limits.MAX_SEQUENCES, most_open)):
        cause = " with this --max-queued-requests" if most == most_open else ""
        raise ValueError(f"The prompts times n may be at most {most}{cause}, not {sequences}.")
    if any(rid and rid.startswith(HEALTH_CHECK_RID_PREFIX) for rid in _each(request.rid)):
        raise ValueError(f"rid may not begin with {HEALTH_CHECK_RID_PREFIX}.")


def check_tokens(request: Any, prompt_length: int, vocab_size: int) -> None:
    """Check the fields of a single, tokenised request against the model."""
    if not prompt_length:
        raise ValueError("The prompt (text or input_ids) is empty.")
    most = min(MAX_TOP_LOGPROBS, vocab_size)
    _check_range("top_logprobs_num (top_logprobs, logprobs)", request.top_logprobs_num, 0, most)
    pack_ids("token_ids_logprob", request.token_ids_logprob or (), vocab_size)
    if len(request.token_ids_logprob or ()) > MAX_SCORED_TOKENS:
        raise ValueError(f"token_ids_logprob may hold at most {MAX_SCORED_TOKENS} tokens.")
    _check_range("logprob_start_len", request.logprob_start_len, -1, prompt_length)


def check_stop_tokens(with_end_of_sequence: set[int]) -> None:
    if len(with_end_of_sequence) > MAX_STOP_TOKENS:
        raise ValueError(
            f"stop_token_ids may hold at most {MAX_STOP_TOKENS} tokens, "
            "the model's end-of-sequence tokens included."
        )


def _check_sampling(sampling: Mapping[str, Any]) -> None:
    for name, value in sampling.items():
        if value is None:
            continue
        if name in SAMPLING_TYPES:
            _check_type(name, value, SAMPLING_TYPES[name])
        elif value != NEUTRAL_SAMPLING[name] if name in NEUTRAL_SAMPLING else value:
            raise _unsupported(name)
    _check_range("n", sampling["n"], 1, limits.MAX_SEQUENCES)
    if (sampling.get("temperature") or 0) > limits.MAX_TEMPERATURE:
        raise ValueError(f"temperature must be at most {limits.MAX_TEMPERATURE}.")
    if 0 < (sampling.get("repetition_penalty") or 0) < limits.LEAST_REPETITION_PENALTY:
        raise ValueError(f"repetition_penalty must be at least {limits.LEAST_REPETITION_PENALTY}.")
    if max(map(len, _each(sampling.get("stop") or "")), default=0) > limits.MAX_STOP_LENGTH:
        raise ValueError(f"stop must hold strings of at most {limits.MAX_STOP_LENGTH} characters.")
    patterns = _each(sampling.get("stop_regex") or [])
    if len(patterns) > MAX_STOP_REGEX_COUNT or any(len(p) > MAX_STOP_REGEX_LEN for p in patterns):
        raise ValueError(
            f"stop_regex takes up to {MAX_STOP_REGEX_COUNT} strings of {MAX_STOP_REGEX_LEN} bytes."
        )
    for name in limits.GRAMMAR_PARAMETERS:
        if len(sampling.get(name) or "") > limits.MAX_GRAMMAR_CHARACTERS:
            raise ValueError(
                f"The grammar ({name}) may have at most {limits.MAX_GRAMMAR_CHARACTERS} characters."
            )
    for token, bias in (sampling.get("logit_bias") or {}).items():
        if not (str(token).isdecimal() and len(str(token)) < 20 and math.isfinite(bias)):
            raise ValueError(
                "logit_bias must map token ids to finite numbers, "
                f"not {reprlib.repr(token)} to {bias}."
            )


def _check_type(name: str, value: object, kind: Any) -> None:
    if kind is float and isinstance(value, float):  # msgspec takes no subclass, such as NumPy's.
        return
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"{name} has the wrong type: {error}.") from None


def _check_names(name: str, value: object) -> None:
    _check_type(name, value, str | list[str] | None)
    if any(len(each or "") > limits.MAX_NAME_LENGTH for each in _each(value)):
        raise ValueError(f"{name} may have at most {limits.MAX_NAME_LENGTH} characters.")


def pack_ids(name: str, ids: Sequence[int], vocab_size: int) -> array:
    """Checks them in the one pass that packs them, since a long prompt waits for it."""
    with suppress(TypeError, OverflowError):
        unsigned = array("Q", ids)  # Python packs these twice as fast as signed ones.
        if np.frombuffer(unsigned, np.uint64).max(initial=0) < vocab_size:
            return array("q", unsigned.tobytes())
    wrong = next(each for each in ids if type(each) is not int or not 0 <= each < vocab_size)
    raise ValueError(f"{name} holds {wrong!r}, but ids run from 0 to {vocab_size - 1}.")


def _check_range(name: str, value: object, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{name} must be an integer from {least} to {most}, not {value!r}.")


def _unsupported(name: str) -> ValueError:
    return ValueError(f"This server does not support {name}.")


def _each(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set) else [value]
