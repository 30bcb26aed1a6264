"""The command line. Flags keep SGLang's names; parsing them does not import it."""

import importlib.metadata
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mk_frontend.errors import StartupError
from mk_frontend.flags.config_file import read_flags
from mk_frontend.flags.engine import add_engine_flags, take_options
from mk_frontend.flags.others import check_other_flags
from mk_frontend.flags.parsing import Parser
from mk_frontend.flags.server import add_server_flags
from mk_frontend.flags.speculation import add_speculation_flags, settle_speculation
from mk_frontend.options import Options


@dataclass(frozen=True)
class Flags:
    options: Options
    """Its `model_path` is still as the user gave it."""
    revision: str | None
    download_dir: str | None
    server: dict[str, Any]
    """Fields of SGLang's `ServerArgs`."""
    draft_revision: str | None = None


def parse_flags(argv: Sequence[str], quiet: bool = False) -> Flags:
    parser = build_parser()
    parsed, others = parser.parse_known_args(expand_config(argv))
    if (ignored := check_other_flags(others, parser.flags())) and not quiet:
        print(f"Ignoring {', '.join(ignored)}: no effect on this engine.", file=sys.stderr)

    values = vars(parsed)
    if values.pop("config") is not None:
        raise StartupError("--config must be written in full, and not inside a config file.")
    if values["model_path"] is None:
        raise StartupError("--model-path is required: a folder, or a Hugging Face name.")
    if (notices := settle_speculation(values)) and not quiet:
        print(*notices, sep="\n", file=sys.stderr)
    options = take_options(values)
    values["served_model_name"] = values["served_model_name"] or options.model_path
    values["json_model_override_args"] = json.dumps(options.json_model_override_args)
    revision, download_dir = values.pop("revision"), values.pop("download_dir")
    draft_revision = values.pop("speculative_draft_model_revision")
    return Flags(options, revision, download_dir, values, draft_revision)


def as_flags(values: Mapping[str, Any]) -> list[str]:
    """The command line that means the same as keyword arguments, or the keys of a config file."""
    words = []
    for key, value in values.items():
        flag = "--" + str(key).replace("_", "-")
        if value is True:
            words.append(flag)
        elif isinstance(value, list | tuple):
            words += [flag, *map(str, value)] if value else []
        elif value is not None and value is not False:
            text = json.dumps(value, default=str) if isinstance(value, dict) else value
            words.append(f"{flag}={text}")
    return words


def expand_config(argv: Sequence[str]) -> list[str]:
    """Puts the flags of a `--config` file first, so that those of the command line win."""
    finder = Parser(add_help=False, allow_abbrev=False)
    finder.add_argument("--config", type=Path)
    found, rest = finder.parse_known_args(argv)
    if found.config is None:
        return rest
    return [*as_flags(read_flags(found.config, build_parser())), *rest]


def build_parser() -> Parser:
    parser = Parser(
        usage="mk-runtime serve MODEL [flags]\n"
        "       python -m mk_runtime.launch_server --model-path MODEL [flags]",
        description="Serve a model over SGLang's and OpenAI's HTTP APIs.",
        epilog="SGLang's other flags are either ignored with a notice, or refused by name.",
    )
    parser.add_argument("--version", action="version", version=version())
    parser.add_argument("--config", help="a YAML file of flags, which the command line overrides")
    add_engine_flags(parser)
    add_speculation_flags(parser)
    add_server_flags(parser)
    return parser


def version() -> str:
    try:
        return f"mk-runtime {importlib.metadata.version('mk-runtime')}"
    except importlib.metadata.PackageNotFoundError:
        return "mk-runtime, from a checkout that is not installed"
