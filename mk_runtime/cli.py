"""The `mk-runtime` command, and the back end of `sglang serve --model-type mk-runtime`."""

import argparse
import importlib
import os
import sys
from typing import Any, NoReturn

from mk_frontend.flags import version

COMMANDS = {
    "serve": ("launch_server", "serve a model"),
    "router": ("launch_router", "serve a model on several GPUs, behind a router"),
    "compare": ("compare", "compare a running server's logprobs with transformers'"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="mk-runtime", epilog="Each command has its own --help.")
    parser.add_argument("--version", action="version", version=version())
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    module, _ = COMMANDS[parser.parse_args(sys.argv[1:2]).command]
    words = sys.argv[2:]
    if words and not words[0].startswith("-"):
        words.insert(0, "--model-path")
    importlib.import_module(f"mk_runtime.{module}").main(words)


def sglang_backend() -> Any:
    """It has no detector, so a plain `sglang serve` still starts SGLang's own engine."""
    from sglang.cli.serve_backends import ServeBackend

    return ServeBackend(api_version=1, run=_become_the_server, requires_model_path=False)


def _become_the_server(request: Any) -> NoReturn:
    """A fresh interpreter, since some of our settings must come before SGLang's import."""
    python = sys.executable
    os.execv(python, [python, "-P", "-m", "mk_runtime.launch_server", *request.argv])
