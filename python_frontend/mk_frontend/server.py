"""Starts SGLang's HTTP server around our scheduler."""

import contextlib
import functools
import json
import logging
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Mapping
from typing import Any, NoReturn

from sglang.srt.entrypoints import http_server
from sglang.srt.managers.tokenizer_manager import ServerStatus
from sglang.srt.server_args import ServerArgs

from mk_frontend import preflight
from mk_frontend.chat.north import PARSER_NAME
from mk_frontend.errors import one_sentence
from mk_frontend.http import log_filter
from mk_frontend.http.routes import install_routes
from mk_frontend.options import Options
from mk_frontend.sglang_compat import forced_calls, responses
from mk_frontend.sglang_compat.north_install import install_chat_handlers
from mk_frontend.supervisor import children
from mk_frontend.supervisor.processes import Processes
from mk_frontend.supervisor.shutdown import Shutdown

WARM_UP_SECONDS = 600
LISTENING_WITHIN_SECONDS = 60


def serve(options: Options, settings: Mapping[str, Any], scheduler: children.Scheduler) -> NoReturn:
    """Serve until a signal or a fault. `settings` are fields of SGLang's `ServerArgs`."""
    processes = Processes(options, settings, scheduler)
    with contextlib.closing(processes), processes.explaining_failure():
        shutdown = Shutdown(processes)
        install_routes(processes.server_info)
        forced_calls.install()
        responses.install()
        log_filter.install()
        http_server.app.add_middleware(shutdown.middleware)
        if settings.get("reasoning_parser") == PARSER_NAME:
            install_chat_handlers()
        # Its lines would give the URL before the server is ready.
        logging.getLogger("uvicorn.error").addFilter(lambda line: line.levelno > logging.INFO)

        server_args = processes.server_args()
        manager, templates, ports, started, watchdog, _ = processes.launch(server_args)
        preflight.check_address(server_args.host, server_args.port)  # Minutes may have passed.
        http_server._setup_and_run_http_server(
            server_args,
            manager,
            templates,
            ports,
            started.scheduler_infos,
            watchdog,
            execute_warmup_func=functools.partial(_warm_up, processes, shutdown),
            launch_callback=functools.partial(_announce, server_args),
        )
    sys.exit(shutdown.exit_status())


def _warm_up(processes: Processes, shutdown: Shutdown, server_args: ServerArgs) -> bool:
    """SGLang's own compiles no chat template, and kills the server if that stops meanwhile."""
    deadline = time.monotonic() + LISTENING_WITHIN_SECONDS
    prompt = {"input_ids": [0]} if server_args.skip_tokenizer_init else {"text": "Hello"}
    while not shutdown.has_begun:
        try:
            _post(server_args, "/generate", prompt | {"sampling_params": {"max_new_tokens": 2}})
            if getattr(processes.manager.tokenizer, "chat_template", None):
                chat = {"model": "any", "messages": [{"role": "user", "content": "Hello"}]}
                with contextlib.suppress(urllib.error.HTTPError):  # The context may be too short.
                    _post(server_args, "/v1/chat/completions", chat | {"max_tokens": 1})
            processes.manager.server_status = ServerStatus.Up
            return not shutdown.has_begun
        except OSError as error:
            is_early = isinstance(getattr(error, "reason", None), ConnectionRefusedError)
            time.sleep(0.1)
            if not shutdown.has_begun and not (is_early and time.monotonic() < deadline):
                processes.fail(one_sentence(error, "The first request failed"))
    return False


def _post(server_args: ServerArgs, route: str, body: Mapping[str, Any]) -> None:
    headers = {"Content-Type": "application/json"}
    if server_args.api_key:
        headers["Authorization"] = f"Bearer {server_args.api_key}"
    request = urllib.request.Request(server_args.url() + route, json.dumps(body).encode(), headers)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(request, timeout=WARM_UP_SECONDS).close()


def _announce(server_args: ServerArgs) -> None:
    info = http_server.get_global_state().scheduler_info
    print(
        f"Ready at {server_args.url()}: {info['decode_backend']} decode on {info['device']}, "
        f"KV for {info['max_total_num_tokens']:,} tokens, "
        f"context of {info['context_length']:,}.",
        flush=True,
    )
