"""Turns SGLang's tokenised requests into ours, and our outputs into its batches."""

import random
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from sglang.srt.managers.io_struct import BatchTokenIDOutput, TokenizedGenerateReqInput

from mk_frontend.grammar.thinking import Thinking, ThinkingMarkers
from mk_frontend.messages import (
    Aborted,
    Failed,
    Finish,
    Generate,
    Logprob,
    Output,
    ReachedLength,
    Rejected,
    ServerInfo,
    Stopped,
)

# The detokenizer decodes the first tokens after this much of the prompt, to get their spacing.
DETOKENIZER_CONTEXT = 5
# A greater bias acts no differently, but could overflow a float32.
MAX_BIAS = 1e30
REGEX_SYNTAX = frozenset(".^$*+?{}[]\\|()")

_NEVER_SENT = dict.fromkeys([
    "indexer_topk", "output_hidden_states", "output_token_entropy_val",
    "output_token_sampling_mask", "placeholder_tokens_idx", "placeholder_tokens_val",
    "routed_experts",
])  # fmt: skip


@dataclass
class OpenRequest:
    """What the detokenizer needs to know with each output, and the scheduler does not."""

    request: Generate
    spaces_between_special_tokens: bool
    no_stop_trim: bool
    thinking: Thinking
    started: bool = False
    completion_tokens: int = 0


def open_request(
    message: TokenizedGenerateReqInput,
    info: ServerInfo,
    seeds: random.Random,
    markers: ThinkingMarkers,
) -> OpenRequest:
    sampling, prompt = message.sampling_params, message.input_ids
    room = info.max_context - len(prompt)
    wanted = sampling.max_new_tokens
    seed = seeds.getrandbits(64) if sampling.sampling_seed is None else sampling.sampling_seed
    greedy = sampling.top_k == 1  # which is also how SGLang writes temperature 0
    # SGLang lists the prompt from logprob_start_len, and gives that first token no logprob.
    scored = message.return_logprob and 0 <= message.logprob_start_len < len(prompt)
    namespace = (message.extra_key, message.cache_salt)
    stop_tokens = frozenset(sampling.stop_token_ids or ())
    # The detokenizer trims a pattern that matches as plain text, so a stream must hold it back.
    plain_patterns = filter(REGEX_SYNTAX.isdisjoint, sampling.stop_regex_strs)
    request = Generate(
        id=message.rid,
        prompt=prompt,
        max_new_tokens=room if wanted is None else min(wanted, room),
        temperature=0.0 if greedy else float(sampling.temperature),
        top_p=float(sampling.top_p),
        top_k=0 if greedy or sampling.top_k >= info.vocab_size else sampling.top_k,
        min_p=float(sampling.min_p),
        seed=seed % 2**64,
        frequency_penalty=float(sampling.frequency_penalty),
        presence_penalty=float(sampling.presence_penalty),
        repetition_penalty=float(sampling.repetition_penalty),
        logit_bias={
            int(token): max(-MAX_BIAS, min(bias, MAX_BIAS))
            for token, bias in (sampling.logit_bias or {}).items()
        },
        min_new_tokens=min(sampling.min_new_tokens, room),
        suppressed_tokens=stop_tokens,
        # As in SGLang, ignore_eos switches off the request's own stop tokens too.
        stop_tokens=frozenset() if sampling.ignore_eos else stop_tokens,
        stop_strings=tuple(filter(None, [*sampling.stop_strs, *plain_patterns])),
        stop_patterns=tuple(filter(None, sampling.stop_regex_strs)),
        skip_special_tokens=sampling.skip_special_tokens,
        stream=bool(message.stream),
        logprobs=bool(message.return_logprob),
        top_logprobs=message.top_logprobs_num if message.return_logprob else 0,
        scored_tokens=tuple(message.token_ids_logprob or ()) if message.return_logprob else (),
        prompt_logprobs_from=message.logprob_start_len + 1 if scored else None,
        cache_namespace=repr(namespace) if any(namespace) else None,
        system_tokens=(sampling.custom_params or {}).get("system_tokens", 0),
    )
    return OpenRequest(
        request,
        sampling.spaces_between_special_tokens,
        sampling.no_stop_trim,
        markers.follow(message),
    )


def unreadable_request(request_id: str) -> OpenRequest:
    """Enough to answer a request that `open_request` failed on."""
    return OpenRequest(Generate(request_id, (), 0), True, False, Thinking())


def output_batch(outputs: Sequence[tuple[OpenRequest, Output]]) -> BatchTokenIDOutput:
    """Also counts the outputs as sent."""
    rows = [_row(state, output) for state, output in outputs]
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    return BatchTokenIDOutput(**columns, **_NEVER_SENT)


def _row(state: OpenRequest, output: Output) -> dict[str, Any]:
    request = state.request
    context = () if state.started else request.prompt[-DETOKENIZER_CONTEXT:]
    state.started = True
    state.completion_tokens += len(output.tokens)
    for token in output.tokens:
        state.thinking.feed(token)

    scored = list(request.scored_tokens)
    prompt_ids: Sequence[int] = ()
    prompt_logprobs: Sequence[Logprob | None] = ()
    if context and (start := request.prompt_logprobs_from) is not None:
        prompt_logprobs = [None, *output.prompt_logprobs]
        prompt_ids = request.prompt[start - 1 :][: len(prompt_logprobs)]

    tiers = {
        "device": output.cached_tokens - output.restored_tokens,
        "host": output.restored_tokens,
    }
    return {
        "rids": request.id,
        "finished_reasons": _finish_reason(output.finish, state.completion_tokens),
        "decoded_texts": "",
        "decode_ids": array("q", [*context, *output.tokens]),
        "read_offsets": len(context),
        "output_ids": array("q", output.tokens),
        "skip_special_tokens": request.skip_special_tokens,
        "spaces_between_special_tokens": state.spaces_between_special_tokens,
        "no_stop_trim": state.no_stop_trim,
        "prompt_tokens": len(request.prompt),
        "reasoning_tokens": state.thinking.tokens,
        "completion_tokens": state.completion_tokens,
        "cached_tokens": output.cached_tokens,
        "cached_tokens_details": tiers if output.restored_tokens else None,
        "spec_verify_ct": sum(output.accepted_drafts),
        "spec_num_correct_drafts": sum(n * steps for n, steps in enumerate(output.accepted_drafts)),
        "spec_correct_drafts_histogram": list(output.accepted_drafts),
        "retraction_counts": output.retractions,
        **_logprob_fields("input", prompt_ids, prompt_logprobs, scored),
        **_logprob_fields(
            "output", output.tokens if request.logprobs else (), output.logprobs, scored
        ),
    }


def _logprob_fields(
    side: str, tokens: Sequence[int], logprobs: Sequence[Logprob | None], scored: list[int]
) -> dict[str, list[Any]]:
    return {
        f"{side}_token_logprobs_idx": list(tokens),
        f"{side}_token_logprobs_val": [entry and entry.logprob for entry in logprobs],
        f"{side}_top_logprobs_idx": [entry and [t for t, _ in entry.top] for entry in logprobs],
        f"{side}_top_logprobs_val": [entry and [p for _, p in entry.top] for entry in logprobs],
        f"{side}_token_ids_logprobs_idx": [entry and scored for entry in logprobs],
        f"{side}_token_ids_logprobs_val": [entry and list(entry.scores) for entry in logprobs],
    }


def _finish_reason(finish: Finish | None, length: int) -> dict[str, Any] | None:
    # SGLang's routes tell an error from a plain abort by the type HTTPStatus, not by its number.
    match finish:
        case None:
            return None
        case Stopped(matched):
            return {"type": "stop", "matched": matched}
        case ReachedLength():
            return {"type": "length", "length": length}
        case Aborted():
            return {"type": "abort", "message": "Aborted"}
        case Rejected(message):
            return {"type": "abort", "message": message, "status_code": HTTPStatus.BAD_REQUEST}
        case Failed(message):
            status = HTTPStatus.INTERNAL_SERVER_ERROR
            return {"type": "abort", "message": message, "status_code": status}
