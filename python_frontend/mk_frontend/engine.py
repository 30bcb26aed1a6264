"""SGLang's offline engine around our scheduler."""

import atexit
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from mk_frontend.options import Options
from mk_frontend.sglang_compat.launcher import SupervisedEngine
from mk_frontend.supervisor import children
from mk_frontend.supervisor.processes import Processes

SERVED = frozenset({
    "async_generate", "flush_cache", "freeze_gc", "generate", "get_all_child_pids",
    "get_model_info", "get_server_info", "shutdown",
})  # fmt: skip


class OfflineEngine(SupervisedEngine):
    """After a fault its requests fail, and the program goes on."""

    def __init__(
        self, options: Options, settings: Mapping[str, Any], scheduler: children.Scheduler
    ) -> None:
        self._supervisor = processes = Processes(options, settings, scheduler)
        self.launch = processes.launch
        try:
            with processes.explaining_failure():
                super().__init__(server_args=processes.server_args())
        except BaseException:
            self.shutdown()
            raise

    def get_server_info(self) -> dict[str, Any]:
        return self.loop.run_until_complete(self._supervisor.server_info())

    def shutdown(self) -> None:
        """Unlike SGLang's shutdown, this leaves the program's other child processes alone."""
        atexit.unregister(self.shutdown)
        # If they kept running, the manager's tasks would report the closed socket as a fault.
        manager = getattr(self, "tokenizer_manager", None)
        for task in manager.asyncio_tasks if manager else ():
            if not task.get_loop().is_closed():
                task.cancel()
        if (rpc := getattr(self, "send_to_rpc", None)) is not None:
            rpc.close(linger=0)
        self._supervisor.close()


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"This engine does not support {name}.")

    return refuse


for _name in dir(SupervisedEngine):
    _is_public = not _name.startswith("_") and not _name.endswith(("_func", "_class"))
    if _is_public and _name not in SERVED and callable(getattr(SupervisedEngine, _name)):
        setattr(OfflineEngine, _name, _refusal(_name))
