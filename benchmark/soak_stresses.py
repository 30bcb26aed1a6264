"""Requests that strain the frontend, which one of the soak's clients sends in turn."""

import asyncio
import contextlib
import io
import json
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from benchmark.agent_client import BenchmarkError, Client
from benchmark.conversations import Json
from benchmark.large_bodies import EMOJI, tool
from benchmark.soak_requests import CHAT, Scale
from mk_frontend import limits

ABANDON_SECONDS = 1


class Stresses:
    """Each raises BenchmarkError if the server answers otherwise than it should."""

    def __init__(self, client: Client, scale: Scale, seed: int) -> None:
        self._client = client
        self._scale = scale
        self._rng = random.Random(seed)

    def each(self) -> Sequence[Callable[[], Awaitable[None]]]:
        of_ids = [self.long_twins, self.too_many_values, self.half_a_body, self.probe_in_a_pause]
        of_text = [self.emoji, self.new_tools, self.too_many_tools, self.abandoned_grammars]
        return of_ids + ([*of_text, self.long_logprobs] if self._scale.has_text else [])

    async def long_twins(self) -> None:
        length = min(60_000, self._scale.longest_prompt)
        ids = self._rng.choices(range(self._scale.vocabulary), k=length)
        await self._generate({"n": 2, "stop_token_ids": [self._scale.vocabulary]}, input_ids=ids)

    async def too_many_values(self) -> None:
        await self._post("generate", {"x": [[]] * 2 * limits.MAX_JSON_VALUES}, 400)

    async def half_a_body(self) -> None:
        async def half() -> AsyncIterator[bytes]:
            yield b'{"input_ids": ['
            await asyncio.Event().wait()

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ABANDON_SECONDS):
                await self._client.session.post("generate", data=half())
                raise BenchmarkError("half a body got an answer")

    async def probe_in_a_pause(self) -> None:
        await self._post("pause_generation", {"mode": "in_place"})
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._get("health"), ABANDON_SECONDS)
        finally:
            await self._post("continue_generation", {})
        await self._get("ready")

    async def emoji(self) -> None:
        await self._post("generate", {"text": EMOJI * 1_200_000}, 400)

    async def new_tools(self) -> None:
        first = self._rng.randrange(10**9)
        status = 200 if self._scale.context > 32_000 else None
        await self._chat(status, tools=list(map(tool, range(first, first + 128))))

    async def too_many_tools(self) -> None:
        await self._chat(400, tools=list(map(tool, range(8000))))

    async def long_logprobs(self) -> None:
        tokens = min(4800, 5 * self._scale.longest_output, self._scale.context // 2)
        await self._chat(200, max_tokens=tokens, ignore_eos=True, logprobs=True, top_logprobs=20)

    async def abandoned_grammars(self) -> None:
        async def abandon() -> None:
            strings = {"type": "string", "maxLength": self._rng.randrange(9000, 10_000)}
            schema = json.dumps({"type": "array", "items": strings, "minItems": 900})
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(ABANDON_SECONDS):
                    await self._generate({"json_schema": schema}, None, stream=True)

        await asyncio.gather(*(abandon() for _ in range(4)))
        await self._generate({"regex": str(self._rng.randrange(10**9))})

    async def _generate(self, sampling: Json, status: int | None = 200, **fields: object) -> None:
        body = {"input_ids": [5], "sampling_params": {"max_new_tokens": 1} | sampling}
        await self._post("generate", body | fields, status)

    async def _chat(self, status: int | None, **fields: object) -> None:
        body = {"model": self._client.model, "messages": [{"role": "user", "content": "Hi"}]}
        await self._post(CHAT, body | {"max_tokens": 1} | fields, status)

    async def _post(self, route: str, body: Json, status: int | None = 200) -> None:
        """With the status None, it may be served or refused."""
        async with self._client.session.post(route, data=_encoded(body)) as response:
            text = await response.text()
            if response.status not in ((status,) if status else (200, 400)):
                raise BenchmarkError(f"HTTP {response.status}: {text[:400]}")

    async def _get(self, route: str) -> None:
        async with self._client.session.get(route, raise_for_status=True):
            pass


def _encoded(body: Json) -> io.BytesIO:
    """aiohttp sends a file in pieces, and warns about a large string."""
    return io.BytesIO(json.dumps(body).encode())
