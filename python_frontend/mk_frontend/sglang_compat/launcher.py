"""SGLang's engine, which also starts the processes of its HTTP server, and its detokenizer."""

import contextlib
import gc
from collections.abc import Callable
from typing import Any, NoReturn

import zmq
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers.detokenizer_manager import DetokenizerManager

from mk_frontend.sglang_compat.tokenizer_loader import install_tokenizer_loader

IDLE_BEAT_MS = 250


class SupervisedEngine(Engine):
    """Leaves the start of its processes to `launch`."""

    launch: Callable[[Any], tuple[Any, ...]]

    def _launch_subprocesses(self, server_args: Any, **hooks: Any) -> tuple[Any, ...]:
        return self.launch(server_args)


def launch_subprocesses(children: dict[str, Any], *args: Any) -> tuple[Any, ...]:
    """Puts each process into `children` at once, so that a start that fails can still end it."""

    class Launcher(Engine):
        @classmethod
        def _launch_scheduler_processes(cls, *args: Any) -> Any:
            result = _, (children["scheduler"],) = super()._launch_scheduler_processes(*args)
            return result

        @classmethod
        def _launch_detokenizer_subprocesses(cls, **named: Any) -> Any:
            started, names = super()._launch_detokenizer_subprocesses(**named)
            (children["detokenizer"],) = started
            return started, names

    return Launcher._launch_subprocesses(*args)


def detokenize_forever(server_args: Any, ports: Any, beat: Callable[[], None]) -> NoReturn:
    """Calls `beat` after each message, and regularly while idle."""
    install_tokenizer_loader()
    detokenizer = DetokenizerManager(server_args, ports)
    detokenizer.soft_watchdog.feed = beat
    detokenizer.recv_from_scheduler.rcvtimeo = IDLE_BEAT_MS
    gc.freeze()
    while True:
        beat()
        with contextlib.suppress(zmq.Again):
            detokenizer.event_loop()
