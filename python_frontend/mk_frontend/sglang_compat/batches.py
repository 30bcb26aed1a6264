"""SGLang's tokenizer manager, with our handling of several prompts or answers in one request."""

import asyncio
import copy
import hashlib
from collections.abc import AsyncIterator
from typing import Any

from sglang.srt.managers.tokenizer_manager import TokenizerManager

# Pickling holds the GIL, so a large batch goes to the scheduler in several messages.
TOKENS_A_MESSAGE = 2**20


class BatchingManager(TokenizerManager):
    async def _handle_batch_request(
        self, obj: Any, request: Any, states: Any
    ) -> AsyncIterator[Any]:
        """Unlike SGLang's own, this sends nothing until every prompt has passed its checks."""
        parts = []
        for prompt in [obj[index] for index in range(obj.batch_size)]:
            message = await self._tokenize_one_request(prompt)
            parts.append((prompt, message))
            if size := getattr(obj, "size", None):
                size.add(message, obj.parallel_sample_num, prompt.return_prompt_token_ids)
                await asyncio.sleep(0)  # Streams go on meanwhile.
        if obj.parallel_sample_num > 1:
            parts = self._samples_of(obj, parts, states)
        for part, message in parts:
            if part.return_prompt_token_ids:
                states[part.rid].prompt_token_ids = list(message.input_ids)
        answers = await self._send_parts(parts, request)
        if obj.stream:
            async for output in self._stream_batch_responses(answers, [p.rid for p, _ in parts]):
                yield output
        else:
            yield await self._collect_batch_responses(answers)

    async def _send_parts(self, parts: list[Any], request: Any) -> list[Any]:
        """Returns a generator of outputs for each part."""
        answers: list[Any] = []
        tokens = 0
        for end, (_, message) in enumerate(parts, 1):
            tokens += len(message.input_ids)
            if tokens >= TOKENS_A_MESSAGE or end == len(parts):
                group, tokens = parts[len(answers) : end], 0
                await self._send_batch_request([sent for _, sent in group])
                answers += [self._wait_one_response(part, request) for part, _ in group]
                await asyncio.sleep(0)
        return answers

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


def _next_seed(seed: int | None) -> int | None:
    if seed is None:
        return None
    digest = hashlib.blake2b(str(seed).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
