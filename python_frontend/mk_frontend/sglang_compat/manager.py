"""SGLang's tokenizer manager, through which every route sends its requests, with our checks."""

import asyncio
import weakref
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any

from fastapi import BackgroundTasks
from sglang.srt.constants import HEALTH_CHECK_RID_PREFIX
from sglang.srt.managers.io_struct import AbortReq, HealthCheckOutput
from sglang.srt.sampling.sampling_params import (
    REQUEST_REASONING_END_TOKEN_IDS_KEY,
    REQUEST_REASONING_IN_GRAMMAR_KEY,
)
from sglang.utils import TypeBasedDispatcher

from mk_frontend import tokenizer
from mk_frontend.http import refusals, validation
from mk_frontend.http.offload import offload
from mk_frontend.http.request_size import RequestSize
from mk_frontend.http.streams import Outcome, outcome_of
from mk_frontend.limits import GRAMMAR_PARAMETERS
from mk_frontend.sglang_compat.batches import BatchingManager
from mk_frontend.sglang_compat.reports import ReportingManager
from mk_frontend.sglang_compat.tokenizer_loader import install_tokenizer_loader

READ_CUSTOM_PARAMS = (REQUEST_REASONING_END_TOKEN_IDS_KEY, REQUEST_REASONING_IN_GRAMMAR_KEY)


class CheckedManager(BatchingManager, ReportingManager):
    context_len: int
    preferred_sampling_params: dict[str, Any] | None

    @property
    def max_req_input_len(self) -> int:
        return self.context_len - 1

    @max_req_input_len.setter
    def max_req_input_len(self, length: int | None) -> None:
        """SGLang sets this from the scheduler's context, which may be shorter than the model's."""
        if length is not None:
            self.context_len = self.model_config.context_len = length + 1

    def init_tokenizer_and_processor(self) -> None:
        install_tokenizer_loader()
        super().init_tokenizer_and_processor()
        # We apply these ourselves, before the checks.
        self._preferred, self.preferred_sampling_params = self.preferred_sampling_params or {}, None

    def init_request_dispatcher(self) -> None:
        super().init_request_dispatcher()
        self._compiling = weakref.WeakValueDictionary[str, Outcome]()
        # The scheduler reports a compiled grammar with this message, which holds only a rid.
        dispatcher = TypeBasedDispatcher([(HealthCheckOutput, self._accept_compiled)])
        dispatcher += self._result_dispatcher
        self._result_dispatcher: TypeBasedDispatcher = dispatcher

    def close(self) -> None:
        # Left to the garbage collector, a context with open sockets keeps Python from exiting.
        self.send_to_scheduler.context.destroy(linger=0)

    def generate_request(self, obj: Any, request: Any = None) -> AsyncIterator[Any]:
        outcome = outcome_of(request)
        if outcome.most_open is None:
            self._check(obj, outcome)
            return super().generate_request(obj, request)

        async def check() -> None:
            if validation.is_slow_to_check(obj):
                await asyncio.to_thread(self._check, obj, outcome)
            else:
                self._check(obj, outcome)

        return outcome.follow(check, super().generate_request(obj, request))

    def _check(self, obj: Any, outcome: Outcome) -> None:
        if self._preferred and not str(obj.rid).startswith(HEALTH_CHECK_RID_PREFIX):
            obj.sampling_params = _with_defaults(obj.sampling_params or {}, self._preferred)
        sequences = outcome.unchecked = validation.check_request(obj)
        if outcome.most_open is not None:
            validation.check_client_request(obj, sequences, outcome.most_open)
            obj.size = RequestSize(sequences, self.context_len)

    def create_abort_task(self, obj: Any) -> BackgroundTasks:
        """Runs after a stream. SGLang's own would also abort a later request with the same rid."""

        async def abort_what_is_left() -> None:
            if hasattr(obj, "is_single"):  # Otherwise it never started.
                for part in [obj] if obj.is_single else [obj[i] for i in range(obj.batch_size)]:
                    if (state := self.rid_to_state.get(part.rid)) and state.obj is part:
                        self.abort_request(part.rid)

        tasks = BackgroundTasks()
        tasks.add_task(abort_what_is_left)
        return tasks

    def _init_req_state(self, obj: Any, request: Any = None) -> None:
        if (most := outcome_of(request).most_open) is not None:
            sequences = 1 if obj.is_single else obj.batch_size * obj.parallel_sample_num
            if len(self.rid_to_state) + sequences > most:
                raise refusals.QueueFull("The request queue is full.")  # SGLang's words
        super()._init_req_state(obj, request)

    def _wait_one_response(self, obj: Any, request: Any = None) -> Any:
        """The sequence has been sent. All that is left to check is whether its grammar compiles."""
        if obj.stream and any(map(obj.sampling_params.get, GRAMMAR_PARAMETERS)):
            self._compiling[obj.rid] = outcome_of(request)
        elif obj.stream:
            outcome_of(request).accept_sequence()
        return super()._wait_one_response(obj, request)

    def _accept_compiled(self, message: HealthCheckOutput) -> None:
        if (outcome := self._compiling.pop(message.rid, None)) is not None:
            outcome.accept_sequence()

    def _mark_state_dispatched(self, rid: str) -> None:
        super()._mark_state_dispatched(rid)
        # An abort that came during a pause, or while tokenising, found nothing in the scheduler.
        if (state := self.rid_to_state.get(rid)) and state.abort_sent:
            self._dispatch_to_scheduler(AbortReq(rid=rid))

    async def _tokenize_texts(self, text: str, *args: Any) -> Any:
        size = refusals.check_text_size(text)
        (ids,) = await offload(size, tokenizer.encode, self.tokenizer, [text])
        return ids, None

    def _validate_one_request(self, obj: Any, input_ids: list[int]) -> None:
        if self.allow_auto_truncate:
            obj.sampling_params = _truncate(input_ids, obj.sampling_params, self.context_len)
        wanted = obj.sampling_params.get("max_new_tokens")
        refusals.check_context(len(input_ids or ()), wanted, self.context_len)
        super()._validate_one_request(obj, input_ids)
        validation.check_tokens(obj, len(input_ids), self.model_config.vocab_size)

    def _create_tokenized_object(self, obj: Any, text: Any, ids: Any, *args: Any) -> Any:
        packed = validation.pack_ids("input_ids (the prompt)", ids, self.model_config.vocab_size)
        tokenized = super()._create_tokenized_object(obj, None, packed, *args)
        if size := getattr(obj, "size", None):
            size.add(tokenized, 1, obj.return_prompt_token_ids)
        sampling = tokenized.sampling_params
        custom = {
            k: v for k, v in (sampling.custom_params or {}).items() if k in READ_CUSTOM_PARAMS
        }
        system_tokens = min(getattr(ids, "system_tokens", 0), len(ids))
        # SGLang's message has no other place for a field of ours.
        sampling.custom_params = custom | {"system_tokens": system_tokens}
        sampling.stop_token_ids = self._stop_tokens(sampling.stop_token_ids or set())
        validation.check_stop_tokens(sampling.stop_token_ids)
        return tokenized

    def _stop_tokens(self, asked: set[int]) -> set[int]:
        """With the end-of-sequence tokens, and without ids that the model cannot produce."""
        tokens = {*asked, *(self.model_config.hf_eos_token_id or ())}
        if self.tokenizer is not None:
            tokens |= {
                self.tokenizer.eos_token_id,
                *(self.tokenizer.additional_stop_token_ids or ()),
            }
        return {t for t in tokens if t is not None and 0 <= t < self.model_config.vocab_size}

    async def _handle_abort_finish_reason(self, out: Any, state: Any, is_stream: bool) -> Any:
        # A rejection comes before any token, so a stream can still be answered with a 400.
        rejected = out["meta_info"]["finish_reason"].get("status_code") == HTTPStatus.BAD_REQUEST
        return await super()._handle_abort_finish_reason(out, state, is_stream and not rejected)


def _with_defaults(sampling: Any, defaults: dict[str, Any]) -> Any:
    if isinstance(sampling, list):
        return [_with_defaults(each, defaults) for each in sampling]
    return sampling | {name: each for name, each in defaults.items() if sampling.get(name) is None}


def _truncate(prompt: list[int], sampling: dict[str, Any], context: int) -> dict[str, Any]:
    """Cuts off the prompt's end, as in SGLang, and returns parameters that fit what is left."""
    del prompt[context - 1 :]
    lengths = [name for name in ("max_new_tokens", "min_new_tokens") if sampling.get(name)]
    return sampling | {name: min(sampling[name], context - len(prompt)) for name in lengths}
