"""The entry points of the scheduler and detokenizer processes."""

import contextlib
import faulthandler
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import setproctitle
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.runtime_context import publish
from sglang.srt.server_args import PortArgs, ServerArgs
from sglang.srt.utils import configure_logger
from tqdm import tqdm

from mk_frontend.errors import StartupError, one_sentence
from mk_frontend.grammar.compiler import GrammarCompiler
from mk_frontend.ipc.link import ZmqLink
from mk_frontend.messages import Link
from mk_frontend.sglang_compat.launcher import detokenize_forever
from mk_frontend.sglang_compat.tokenizer_loader import load_tokenizer
from mk_frontend.supervisor.heartbeat import Heartbeat
from mk_frontend.supervisor.run_folder import reserve_metric_files
from mk_frontend.supervisor.watchdog import SHOW_STACKS

logger = logging.getLogger(__name__)

Scheduler = Callable[[Link], None]
"""Serves until it is killed. Raises StartupError if it cannot start."""


def run_scheduler(
    scheduler: Scheduler,
    reports: Connection,
    heartbeat: Path,
    server_args: ServerArgs,
    ports: PortArgs,
    *rest: Any,
) -> None:
    """SGLang passes the arguments from `server_args` on. The last is a pipe to its launcher."""
    with _running_as("scheduler", server_args, reports):
        tokenizer = None
        if not server_args.skip_tokenizer_init:
            logger.info("Loading the tokenizer, and indexing it for grammars.")
            tokenizer = load_tokenizer(server_args.tokenizer_path, server_args.trust_remote_code)
        compiler = GrammarCompiler.of(tokenizer, ModelConfig.from_server_args(server_args))
        seed, parser = server_args.random_seed, server_args.reasoning_parser
        link = ZmqLink(ports, rest[-1], tokenizer, seed, parser, compiler)
        link.beat = Heartbeat(heartbeat).beat
        scheduler(link)


def run_detokenizer(
    reports: Connection, heartbeat: Path, server_args: ServerArgs, ports: PortArgs
) -> None:
    with _running_as("detokenizer", server_args, reports):
        detokenize_forever(server_args, ports, Heartbeat(heartbeat).beat)


@contextlib.contextmanager
def _running_as(role: str, server_args: ServerArgs, reports: Connection) -> Iterator[None]:
    setproctitle.setproctitle(f"sglang::{role}")
    faulthandler.enable()
    faulthandler.register(SHOW_STACKS)
    # tqdm's own lock is a file in /dev/shm, which a killed process would leave there.
    tqdm.set_lock(threading.RLock())
    configure_logger(server_args)
    publish(server_args, role=role)
    try:
        if server_args.enable_metrics:
            reserve_metric_files()
        yield
    except Exception as error:
        if isinstance(error, StartupError):
            for note in getattr(error, "__notes__", []):
                print(note, file=sys.stderr)
        else:
            logger.exception("The %s failed.", role)
        reports.send(one_sentence(error, f"The {role} failed"))
        # An orderly exit would wait for sockets, grammars and a GPU that may be stuck.
        os._exit(1)
