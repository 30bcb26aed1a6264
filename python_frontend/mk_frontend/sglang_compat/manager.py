"""SGLang's tokenizer manager, through which every route sends its requests, with our checks."""

import asyncio
import copy
import hashlib
import weakref
from array import array
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any

from fastapi import BackgroundTasks
from sglang.srt.managers.io_struct import AbortReq, HealthCheckOutput
from sglang.srt.managers.tokenizer_manager import ServerStatus, TokenizerManager
from sglang.srt.sampling.sampling_params import (
    REQUEST_REASONING_END_TOKEN_IDS_KEY,
    REQUEST_REASONING_IN_GRAMMAR_KEY,
)
from sglang.utils import TypeBasedDispatcher

from mk_frontend.http import refusals, validation
from mk_frontend.http.streams import Outcome, outcome_of
from mk_frontend.limits import GRAMMAR_PARAMETERS
from mk_frontend.sglang_compat import off_loop

# A shorter text is tokenised in about a millisecond, which a thread would only add to.
TOKENISE_IN_THREAD_FROM = 2000
READ_CUSTOM_PARAMS = (REQUEST_REASONING_END_TOKEN_IDS_KEY, REQUEST_REASONING_IN_GRAMMAR_KEY)


class CheckedManager(TokenizerManager):
    context_len: int

    @property
    def max_req_input_len(self) -> int:
        return self.context_len - 1

    @max_req_input_len.setter
    def max_req_input_len(self, length: int | None) -> None:
        """SGLang sets this from the scheduler's context, which may be shorter than the model's."""
        if length is not None:
            self.context_len = self.model_config.context_len = length + 1

    def init_tokenizer_and_processor(self) -> None:
        super().init_tokenizer_and_processor()
        off_loop.install()

    def init_request_dispatcher(self) -> None:
        super().init_request_dispatcher()
        self._compiling = weakref.WeakValueDictionary[str, Outcome]()
        # The scheduler reports a compiled grammar with this message, which holds only a rid.
        dispatcher = TypeBasedDispatcher([(HealthCheckOutput, self._accept_compiled)])
        dispatcher += self._result_dispatcher
        self._result_dispatcher: TypeBasedDispatcher = dispatcher

    def mark_ready(self) -> None:
        self.server_status = ServerStatus.Up

    def close(self) -> None:
        # Left to the garbage collector, a context with open sockets keeps Python from exiting.
        self.send_to_scheduler.context.destroy(linger=0)

    def generate_request(self, obj: Any, request: Any = None) -> AsyncIterator[Any]:
        outcome = outcome_of(request)
        with outcome.noting_refusal():
            sequences = outcome.unchecked = validation.check_request(obj)
            if outcome.most_open is not None:
                validation.check_client_request(obj, sequences, outcome.most_open)
        return outcome.follow(super().generate_request(obj, request))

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
        refusals.check_text_length(len(text))
        tokenize = super()._tokenize_texts
        if len(text) >= TOKENISE_IN_THREAD_FROM:
            tokenize = off_loop.in_a_thread(tokenize)
        return await tokenize(text, *args)

    def _validate_one_request(self, obj: Any, input_ids: list[int]) -> None:
        wanted = obj.sampling_params.get("max_new_tokens")
        refusals.check_context(len(input_ids or ()), wanted, self.context_len)
        super()._validate_one_request(obj, input_ids)
        validation.check_tokens(obj, input_ids, self.model_config.vocab_size)

    def _create_tokenized_object(self, obj: Any, text: Any, ids: Any, *args: Any) -> Any:
        # Python packs unsigned numbers twice as fast, and the ids are known to be in range.
        packed = array("q", array("Q", ids).tobytes())
        tokenized = super()._create_tokenized_object(obj, None, packed, *args)
        validation.check_size(validation.size_of(tokenized))
        sampling = tokenized.sampling_params
        custom = {
            k: v for k, v in (sampling.custom_params or {}).items() if k in READ_CUSTOM_PARAMS
        }
        # SGLang's message has no other place for a field of ours.
        sampling.custom_params = custom | {"system_tokens": getattr(ids, "system_tokens", 0)}
        stop_tokens = self._end_of_sequence_tokens() | (sampling.stop_token_ids or set())
        validation.check_stop_tokens(stop_tokens)
        sampling.stop_token_ids = stop_tokens
        return tokenized

    def _end_of_sequence_tokens(self) -> set[int]:
        tokens = set(self.model_config.hf_eos_token_id or ())
        if self.tokenizer is not None:
            tokens |= {
                self.tokenizer.eos_token_id,
                *(self.tokenizer.additional_stop_token_ids or ()),
            }
        return {t for t in tokens if t is not None and 0 <= t < self.model_config.vocab_size}

    async def _handle_batch_request(
        self, obj: Any, request: Any, states: Any
    ) -> AsyncIterator[Any]:
        """Unlike SGLang's own, this sends nothing until every prompt has passed its checks."""
        parts, size = [], 0
        for prompt in [obj[index] for index in range(obj.batch_size)]:
            message = await self._tokenize_one_request(prompt)
            parts.append((prompt, message))
            size += validation.size_of(message) * obj.parallel_sample_num
            if request is not None:
                validation.check_size(size)
                await asyncio.sleep(0)  # Streams go on meanwhile.
        if obj.parallel_sample_num > 1:
            parts = self._samples_of(obj, parts, states)
        for part, message in parts:
            if part.return_prompt_token_ids:
                states[part.rid].prompt_token_ids = list(message.input_ids)
        await self._send_batch_request([message for _, message in parts])
        answers = [self._wait_one_response(part, request) for part, _ in parts]
        if obj.stream:
            async for output in self._stream_batch_responses(answers, [p.rid for p, _ in parts]):
                yield output
        else:
            yield await self._collect_batch_responses(answers)

    def _samples_of(self, obj: Any, parts: list[Any], states: Any) -> list[Any]:
        """SGLang gives the n samples random ids, and sends them only after a prefill-only request.
        An abort would miss them for either reason. Our scheduler shares their prefill by itself.
        """
        replaced = {rid: self.rid_to_state.pop(rid) for rid in obj.rid}
        samples = []
        for prompt, message in parts:
            seed = message.sampling_params.sampling_seed
            for number in range(obj.parallel_sample_num):
                sample, sent = copy.copy(prompt), copy.copy(message)
                sample.rid = sent.rid = f"{prompt.rid}_{number}"
                sent.sampling_params = copy.copy(message.sampling_params)
                sent.sampling_params.sampling_seed, seed = seed, _next_seed(seed)
                self._init_req_state(sample)
                state = states[sample.rid] = self.rid_to_state[sample.rid]
                state.abort_sent = replaced[prompt.rid].abort_sent
                sent.time_stats = state.time_stats
                samples.append((sample, sent))
        return samples

    async def _handle_abort_finish_reason(self, out: Any, state: Any, is_stream: bool) -> Any:
        # A rejection comes before any token, so a stream can still be answered with a 400.
        rejected = out["meta_info"]["finish_reason"].get("status_code") == HTTPStatus.BAD_REQUEST
        return await super()._handle_abort_finish_reason(out, state, is_stream and not rejected)


def _next_seed(seed: int | None) -> int | None:
    if seed is None:
        return None
    digest = hashlib.blake2b(str(seed).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
