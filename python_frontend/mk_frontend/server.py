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

import uvicorn
from sglang.srt.environ import envs
from sglang.srt.server_args import ServerArgs
from sglang.srt.utils import set_uvicorn_logging_configs

from mk_frontend import preflight
from mk_frontend.api.routes import Api
from mk_frontend.direct import open_direct
from mk_frontend.errors import one_sentence
from mk_frontend.http.auth import RequireApiKey
from mk_frontend.http.slow_clients import StallTimeoutProtocol
from mk_frontend.options import Options
from mk_frontend.sglang_compat.app import build_app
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
        server_args = processes.server_args()
        manager, templates, *_ = processes.launch(server_args)
        info = processes.scheduler_info
        warm_up = functools.partial(_warm_up, processes, shutdown)
        announce = functools.partial(_announce, server_args, info)
        app = build_app(manager, templates, info, processes.server_info, warm_up, announce)
        escapes = not settings.get("allow_control_tokens")
        Api(manager, templates.chat_template_name, escapes).install(app)
        app.add_middleware(shutdown.middleware)
        if server_args.api_key:
            app.add_middleware(RequireApiKey, server_args.api_key)
        preflight.check_address(server_args.host, server_args.port)  # Minutes may have passed.
        shutdown.run(_http_server(app, server_args))
    sys.exit(shutdown.exit_status())


def _http_server(app: Any, server_args: ServerArgs) -> uvicorn.Server:
    set_uvicorn_logging_configs(server_args)
    # uvicorn's own start-up lines would give the URL before the server is ready.
    logging.getLogger("uvicorn.error").addFilter(lambda line: line.levelno > logging.INFO)
    config = uvicorn.Config(
        app,
        server_args.host,
        server_args.port,
        loop="uvloop",
        http=StallTimeoutProtocol,
        log_level=server_args.log_level_http or server_args.log_level,
        timeout_keep_alive=envs.SGLANG_TIMEOUT_KEEP_ALIVE.get(),
    )
    return uvicorn.Server(config)


def _warm_up(processes: Processes, shutdown: Shutdown, server_args: ServerArgs) -> bool:
    """Unlike SGLang's warm-up, this compiles the chat template, and gives way to a shutdown."""
    deadline = time.monotonic() + LISTENING_WITHIN_SECONDS
    prompt = {"input_ids": [0]} if server_args.skip_tokenizer_init else {"text": "Hello"}
    sampling = {"max_new_tokens": 2, "min_new_tokens": 0}
    while not shutdown.has_begun:
        try:
            _post(server_args, "/generate", prompt | {"sampling_params": sampling})
            if getattr(processes.manager.tokenizer, "chat_template", None):
                chat = {"model": "any", "messages": [{"role": "user", "content": "Hello"}]}
                with contextlib.suppress(urllib.error.HTTPError):  # The context may be too short.
                    _post(server_args, "/v1/chat/completions", chat | {"max_tokens": 1})
            processes.manager.mark_ready()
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
    open_direct(request, timeout=WARM_UP_SECONDS).close()


def _announce(server_args: ServerArgs, info: Mapping[str, Any]) -> None:
    host_tokens = info.get("host_kv_tokens")
    in_host = f", a host cache of {host_tokens:,}" if host_tokens else ""
    slots = info.get("max_mamba_cache_size")
    states = f"{slots:,} recurrent states, " if slots else ""
    print(
        f"Ready at {server_args.url()}: {info['decode_backend']} decode on {info['device']}, "
        f"KV for {info['max_total_num_tokens']:,} tokens{in_host}, {states}"
        f"context of {info['context_length']:,}.",
        flush=True,
    )
