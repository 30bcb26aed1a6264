"""SGLang's offline engine around our scheduler."""

import asyncio
import atexit
import functools
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from http import HTTPStatus
from typing import Any, NoReturn

from mk_frontend.loop_thread import LoopThread
from mk_frontend.options import Options
from mk_frontend.sglang_compat.launcher import SupervisedEngine
from mk_frontend.supervisor import children
from mk_frontend.supervisor.processes import Processes

SERVED = frozenset({
    "async_generate", "flush_cache", "freeze_gc", "generate", "get_all_child_pids",
    "get_model_info", "get_server_info", "shutdown",
})  # fmt: skip
LAST_ANSWERS_SECONDS = 1


class OfflineEngine(SupervisedEngine):
    """After a fault its requests fail, and the program goes on.

    SGLang's tokenizer manager belongs to one event loop. Here that has a thread of its own, so any
    thread or loop may call the engine.
    """

    def __init__(
        self, options: Options, settings: Mapping[str, Any], scheduler: children.Scheduler
    ) -> None:
        self._supervisor = processes = Processes(options, settings, scheduler)
        self._thread = LoopThread()
        self.launch = processes.launch
        try:
            with processes.explaining_failure():
                super().__init__(server_args=processes.server_args())
        except BaseException:
            self.shutdown()
            raise

    @functools.wraps(SupervisedEngine.generate)
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        answer = self._thread.run(super().async_generate(*args, **kwargs))
        return self._stream(answer) if isinstance(answer, AsyncGenerator) else answer

    @functools.wraps(SupervisedEngine.async_generate)
    async def async_generate(self, *args: Any, **kwargs: Any) -> Any:
        answer = await self._thread.wait(super().async_generate(*args, **kwargs))
        return self._async_stream(answer) if isinstance(answer, AsyncGenerator) else answer

    def flush_cache(self) -> Any:
        return self._thread.run(self.tokenizer_manager.flush_cache())

    def freeze_gc(self) -> None:
        self._thread.run(self.tokenizer_manager.freeze_gc())

    def get_server_info(self) -> dict[str, Any]:
        return self._thread.run(self._supervisor.server_info())

    def shutdown(self) -> None:
        """Unlike SGLang's shutdown, this leaves the program's other child processes alone."""
        atexit.unregister(self.shutdown)
        self._thread.close(self._end_requests())
        if (rpc := getattr(self, "send_to_rpc", None)) is not None:
            rpc.close(linger=0)
        self._supervisor.close()

    def _stream(self, outputs: AsyncGenerator[Any, None]) -> Iterator[Any]:
        """Dropping `outputs` closes it in the engine's loop, which aborts the request."""
        while (output := self._thread.run(_next_output(outputs))) is not None:
            yield output

    async def _async_stream(self, outputs: AsyncGenerator[Any, None]) -> AsyncIterator[Any]:
        while (output := await self._thread.wait(_next_output(outputs))) is not None:
            yield output

    async def _end_requests(self) -> None:
        """Other threads may be waiting for them."""
        if manager := getattr(self, "tokenizer_manager", None):
            manager.fail_requests(HTTPStatus.SERVICE_UNAVAILABLE, "The engine was shut down.")
        if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            _, left = await asyncio.wait(tasks, timeout=LAST_ANSWERS_SECONDS)
            for task in left:
                task.cancel()
            await asyncio.gather(*left, return_exceptions=True)


async def _next_output(outputs: AsyncGenerator[Any, None]) -> Any:
    """With copies of its lists, to which the manager goes on appending."""
    if (output := await anext(outputs, None)) is None:
        return None
    return _copy_lists(output) | {"meta_info": _copy_lists(output["meta_info"])}


def _copy_lists(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: each.copy() if type(each) is list else each for name, each in fields.items()}


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"This engine does not support {name}.")

    return refuse


for _name in dir(SupervisedEngine):
    _is_public = not _name.startswith("_") and not _name.endswith(("_func", "_class"))
    if _is_public and _name not in SERVED and callable(getattr(SupervisedEngine, _name)):
        setattr(OfflineEngine, _name, _refusal(_name))
