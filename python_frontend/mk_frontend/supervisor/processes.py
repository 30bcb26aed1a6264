"""SGLang's tokenizer and detokenizer around our scheduler, for the server and for `Engine`."""

import contextlib
import logging
import multiprocessing
import os
import resource
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

import psutil
from sglang.srt.entrypoints.engine import init_tokenizer_manager
from sglang.srt.managers.load_snapshot import ShmLoadSnapshotWriter, file_size, shm_path_for
from sglang.srt.server_args import PortArgs, ServerArgs
from sglang.srt.utils import configure_logger

from mk_frontend.errors import StartupError, one_sentence
from mk_frontend.grammar import sandbox
from mk_frontend.options import Options
from mk_frontend.sglang_compat.launcher import launch_subprocesses
from mk_frontend.sglang_compat.stoppable import StoppableManager
from mk_frontend.sglang_compat.table import VERSION as SGLANG_VERSION
from mk_frontend.supervisor import children
from mk_frontend.supervisor.die_with_parent import DiesWithParent, in_a_lasting_thread
from mk_frontend.supervisor.heartbeat import Heartbeat
from mk_frontend.supervisor.run_folder import (
    METRICS_FOLDER,
    RunFolder,
    reserve,
    reserve_metric_files,
)
from mk_frontend.supervisor.settings import check_settings
from mk_frontend.supervisor.watchdog import Pulse, Watchdog, describe_end

logger = logging.getLogger(__name__)

OWN_SETTINGS = ("watchdog_timeout", "allow_control_tokens")
ROLES = ("scheduler", "detokenizer")
SOCKETS = ("tokenizer", "scheduler_input", "detokenizer", "rpc", "metrics")
MEGAKERNEL_WATCHDOG_SECONDS = 60
# One chunk of prefill can take minutes on a CPU.
EAGER_WATCHDOG_SECONDS = 1800
REAP_SECONDS = 60
# psutil reads /proc, which fails while we are at the limit on open files.
CANNOT_LOOK = (psutil.Error, OSError)


class Processes:
    """Starts the scheduler and the detokenizer, watches them, and ends them."""

    manager: StoppableManager
    watchdog: Watchdog
    scheduler_info: dict[str, Any]

    def __init__(
        self, options: Options, settings: Mapping[str, Any], scheduler: children.Scheduler
    ) -> None:
        """`settings` are fields of SGLang's `ServerArgs`."""
        check_settings(settings)
        self.fault: str | None = None
        self.after_fault: Callable[[], None] = lambda: None
        """Called from any thread, once the requests are being failed."""
        self._options = options
        self._settings: dict[str, Any] = {
            "model_path": options.model_path,
            "load_format": options.load_format,
            **settings,
        }
        self._scheduler = scheduler
        self._reports, self._report_writer = multiprocessing.Pipe(duplex=False)
        self._children: dict[str, Any] = {}
        self._opened = contextlib.ExitStack()
        self.folder = RunFolder()
        self._opened.callback(self.folder.remove)

    def server_args(self) -> ServerArgs:
        given = {k: v for k, v in self._settings.items() if k not in OWN_SETTINGS}
        # SGLang's processes never use the GPU, whatever the scheduler does. Nor do they take
        # images or hold the prefix cache, whose settings SGLang would check against the model.
        return ServerArgs(device="cpu", enable_multimodal=False, disable_radix_cache=True, **given)

    def launch(self, server_args: ServerArgs) -> tuple[Any, ...]:
        """Returns what SGLang's `Engine._launch_subprocesses` does, but with our watchdog."""
        configure_logger(server_args)
        logger.info("Starting the scheduler and the detokenizer.")
        _raise_the_limit_on_open_files()
        if server_args.enable_metrics and METRICS_FOLDER not in os.environ:
            os.environ[METRICS_FOLDER] = str(self.folder.path)
            self._opened.callback(os.environ.pop, METRICS_FOLDER, None)
        _reserve_load_file(self.folder.path.name)
        if server_args.enable_metrics:
            reserve_metric_files()
        beats = [self.folder.path / f"{role}-heartbeat" for role in ROLES]
        launched = in_a_lasting_thread(
            launch_subprocesses,
            self._children,
            server_args,
            self._start_manager,
            DiesWithParent(
                partial(children.run_scheduler, self._scheduler, self._report_writer, beats[0])
            ),
            DiesWithParent(partial(children.run_detokenizer, self._report_writer, beats[1])),
            self._ports(),
        )
        manager, templates, ports, started, their_watchdog, daemons = launched
        their_watchdog.stop()

        (self.scheduler_info,) = started.scheduler_infos
        manager.report_drafts(self.scheduler_info.get("speculative_num_draft_tokens"))
        is_fast = self.scheduler_info["decode_backend"] == "megakernel"
        timeout = self._settings["watchdog_timeout"] = self._settings.get("watchdog_timeout") or (
            MEGAKERNEL_WATCHDOG_SECONDS if is_fast else EAGER_WATCHDOG_SECONDS
        )
        pulses = [
            Pulse(role, self._children[role].pid, Heartbeat(path).count)
            for role, path in zip(ROLES, beats, strict=True)
        ]
        sandboxes = (each for each in self._helpers() if _has_title(each, sandbox.TITLE))
        helpers = dict(zip(["grammar compiler"], sandboxes, strict=False))
        self.watchdog = Watchdog(self._children, helpers, pulses, self._reports, timeout, self.fail)
        self.watchdog.start()
        return manager, templates, ports, started, self.watchdog, daemons

    @contextlib.contextmanager
    def explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            logger.debug("The server could not start.", exc_info=True)
            if self.fault or self._reports.poll():
                raise StartupError(self.fault or self._reports.recv()) from None
            for role, child in self._children.items():
                if child.exitcode is not None:
                    raise StartupError(describe_end(role, child.exitcode)) from None
            raise StartupError(one_sentence(error, "The server could not start")) from None

    def fail(self, cause: str) -> None:
        """Fails every request and ends the children. Any thread may call it."""
        if self.fault is None:
            self.fault = cause
            logger.critical("%s Open requests fail, and the server stops.", cause)
            self.manager.fail_requests(HTTPStatus.INTERNAL_SERVER_ERROR, cause)
            self.kill()
            self.after_fault()

    async def server_info(self) -> dict[str, Any]:
        """SGLang's own answer lists hundreds of its defaults, which say nothing about us."""
        return {
            **{name: value for name, value in self._settings.items() if name != "api_key"},
            "disable_radix_cache": self._options.disable_radix_cache,
            **dict.fromkeys(["tp_size", "dp_size", "pp_size"], 1),
            **self.scheduler_info,
            "internal_states": await self.manager.get_internal_state(),
            "open_requests": len(self.manager.rid_to_state),
            "pid": os.getpid(),
            "version": SGLANG_VERSION,
        }

    def kill(self) -> None:
        """Ends our own children and theirs, and none of the program's others."""
        if hasattr(self, "watchdog"):
            self.watchdog.stop()
        helpers = self._helpers()
        for process in [*self._children.values(), *helpers]:
            with contextlib.suppress(*CANNOT_LOOK):
                process.kill()

    def close(self) -> None:
        self.kill()
        for child in self._children.values():
            child.join(REAP_SECONDS)  # The GPU's memory is free only then.
        self._opened.close()

    def _ports(self) -> PortArgs:
        return PortArgs(
            **{f"{name}_ipc_name": f"ipc://{self.folder.path / name}" for name in SOCKETS},
            nccl_port=0,
            tokenizer_worker_ipc_name=None,
            decoupled_spec_ipc_config=None,
            instance_id=self.folder.path.name,
        )

    def _start_manager(self, server_args: ServerArgs, ports: PortArgs) -> Any:
        def make_manager(*args: Any) -> StoppableManager:
            self.manager = StoppableManager(*args)
            self.manager.on_fault = self.fail
            self._opened.callback(self.manager.close)
            return self.manager

        return init_tokenizer_manager(server_args, ports, make_manager)

    def _helpers(self) -> list[psutil.Process]:
        """The children's children: the grammar sandbox, its jobs, and compilers such as nvcc."""
        helpers: list[psutil.Process] = []
        for child in self._children.values():
            with contextlib.suppress(*CANNOT_LOOK):
                helpers += psutil.Process(child.pid).children(True) if child.is_alive() else []
        return helpers


def _reserve_load_file(instance_id: str) -> None:
    path = shm_path_for(instance_id)
    reserve(Path(path), file_size(dp_size=1))
    ShmLoadSnapshotWriter(path, dp_size=1, dp_rank=0).close()  # SGLang's reader expects a header.


def _has_title(process: psutil.Process, title: str) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return title in process.cmdline()
    return False


def _raise_the_limit_on_open_files() -> None:
    """SGLang asks for 65,535. If the hard limit is lower, it leaves the soft limit as it is."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < most < 65_535:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
