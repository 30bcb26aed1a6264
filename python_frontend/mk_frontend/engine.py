"""SGLang's offline engine around our scheduler."""

import atexit
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import sglang.srt.entrypoints.engine as sglang_engine

from mk_frontend.options import Options
from mk_frontend.supervisor import children
from mk_frontend.supervisor.processes import Processes

SERVED = frozenset({
    "async_generate", "flush_cache", "freeze_gc", "generate", "get_all_child_pids",
    "get_model_info", "get_server_info", "shutdown",
})  # fmt: skip


class OfflineEngine(sglang_engine.Engine):
    """After a fault its requests fail, and the program goes on."""

    def __init__(
        self, options: Options, settings: Mapping[str, Any], scheduler: children.Scheduler
    ) -> None:
        self._processes = processes = Processes(options, settings, scheduler)
        try:
            with processes.explaining_failure():
                super().__init__(server_args=processes.server_args())
        except BaseException:
            self.shutdown()
            raise

    def _launch_subprocesses(self, server_args: Any, **hooks: Any) -> tuple[Any, ...]:
        return self._processes.launch(server_args)

    def get_server_info(self) -> dict[str, Any]:
        (scheduler_info,) = self._scheduler_init_result.scheduler_infos
        return self.loop.run_until_complete(self._processes.server_info(scheduler_info))

    def shutdown(self) -> None:
        """Unlike SGLang's, spares the program's other child processes."""
        atexit.unregister(self.shutdown)
        # Left running, its tasks would take a closed socket for a fault.
        manager = getattr(self, "tokenizer_manager", None)
        for task in manager.asyncio_tasks if manager else ():
            if not task.get_loop().is_closed():
                task.cancel()
        if (rpc := getattr(self, "send_to_rpc", None)) is not None:
            rpc.close(linger=0)
        self._processes.close()


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"This engine does not support {name}.")

    return refuse


for _name in dir(sglang_engine.Engine):
    _is_public = not _name.startswith("_") and not _name.endswith(("_func", "_class"))
    if _is_public and _name not in SERVED and callable(getattr(sglang_engine.Engine, _name)):
        setattr(OfflineEngine, _name, _refusal(_name))
