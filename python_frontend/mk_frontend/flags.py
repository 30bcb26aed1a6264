"""The command line. Flags keep SGLang's names; parsing them does not import it."""

import argparse
import contextlib
import dataclasses
import json
import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import yaml

from mk_frontend.errors import StartupError
from mk_frontend.limits import DEFAULT_QUEUED_REQUESTS
from mk_frontend.options import Options
from mk_frontend.other_flags import check_other_flags


@dataclass(frozen=True)
class Flags:
    options: Options
    """Its `model_path` is still as the user gave it."""
    revision: str | None
    server: dict[str, Any]
    """Fields of SGLang's `ServerArgs`."""


def parse_flags(argv: Sequence[str], quiet: bool = False) -> Flags:
    parsed, others = _parser().parse_known_args(expand_config(argv))
    if (ignored := check_other_flags(others)) and not quiet:
        print(f"Ignoring {', '.join(ignored)}: no effect on this engine.", file=sys.stderr)

    values = vars(parsed)
    if values.pop("config") is not None:
        raise StartupError("--config must be written in full, and not inside a config file.")
    for name in ("device", "dtype", "decode_backend"):
        if values[name] == "auto":
            values[name] = None
    if values["load_format"] == "safetensors":
        values["load_format"] = "auto"
    options = Options(**{f.name: values.pop(f.name) for f in dataclasses.fields(Options)})
    values["served_model_name"] = values["served_model_name"] or options.model_path
    return Flags(options, revision=values.pop("revision"), server=values)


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
            words.append(f"{flag}={json.dumps(value) if isinstance(value, dict) else value}")
    return words


def expand_config(argv: Sequence[str]) -> list[str]:
    """Puts the flags of a `--config` file first, so that those of the command line win."""
    finder = Parser(add_help=False, allow_abbrev=False)
    finder.add_argument("--config", type=Path)
    found, rest = finder.parse_known_args(argv)
    if found.config is None:
        return rest
    try:
        values = yaml.safe_load(found.config.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        reason = " ".join(str(error).split())
        raise StartupError(f"Cannot read --config {found.config}: {reason}.") from None
    if not isinstance(values, dict):
        raise StartupError(f"--config {found.config} must map the names of flags to their values.")
    return [*as_flags(values), *rest]


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message.removeprefix('argument ')}.")


def _number(kind: type, wanted: str, accept: Callable[[Any], bool]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if accept(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {wanted}, not {text!r}")

    return parse


def _json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"must be a JSON object, not {text!r}")


def _host(text: str) -> str:
    if not text:  # As from a variable that is not set. It would mean every interface.
        raise argparse.ArgumentTypeError("is empty")
    return text


def _api_key(text: str) -> str:
    if not re.fullmatch("[!-~]+( +[!-~]+)*", text):  # An empty key would leave the server open.
        raise argparse.ArgumentTypeError("must be printable ASCII, and not empty")
    return text


def _parser() -> argparse.ArgumentParser:
    count = _number(int, "a positive integer", lambda n: n > 0)
    index = _number(int, "0 or a positive integer", lambda n: n >= 0)
    port = _number(int, "from 1 to 65535", lambda n: 0 < n < 65536)
    share = _number(float, "above 0 and at most 1", lambda x: 0 < x <= 1)
    ratio = _number(float, "a positive number", lambda x: 0 < x < math.inf)

    parser = Parser(
        prog="python -m mk_runtime.launch_server",
        description="Serve a model over SGLang's and OpenAI's HTTP APIs.",
        epilog="SGLang's other flags are either ignored with a notice, or refused by name.",
    )
    parser.add_argument("--config", help="a YAML file of flags, which the command line overrides")

    add = parser.add_argument_group("model").add_argument
    add("--model-path", "--model", required=True, help="a folder, or a Hugging Face name")
    add("--revision", help="the branch, tag or commit of a Hugging Face model")
    add(
        "--load-format",
        choices=["auto", "safetensors", "dummy"],
        default="auto",
        help="dummy makes random weights",
    )
    add("--device", choices=["auto", "cpu", "cuda"], help="default: the GPU, if there is one")
    add("--base-gpu-id", dest="gpu_id", type=index, default=0, help="which GPU (default: 0)")
    add("--dtype", choices=["auto", "bfloat16", "float32"], help="of weights and KV")
    add(
        "--quantization",
        choices=["fp8", "compressed-tensors"],
        help="fp8 quantises the MLPs as they load (default: as the checkpoint is stored)",
    )
    add(
        "--decode-backend",
        choices=["auto", "megakernel", "eager"],
        help="default: the megakernel, where it can run the model",
    )

    add = parser.add_argument_group("memory and batching").add_argument
    add("--context-length", type=count, help="the most tokens in a request, output included")
    add("--mem-fraction-static", type=share, help="the share of memory for weights and KV")
    add("--max-total-tokens", type=count, help="the most tokens of KV to allocate")
    add("--swa-full-tokens-ratio", type=ratio, help="sliding-window KV tokens per full KV token")
    add("--max-running-requests", type=count, help="further requests wait")
    add(
        "--max-queued-requests",
        type=index,
        default=DEFAULT_QUEUED_REQUESTS,
        help=f"further requests get a 503 (default: {DEFAULT_QUEUED_REQUESTS})",
    )
    add("--chunked-prefill-size", type=count, help="the most prompt tokens in one forward pass")
    add("--disable-radix-cache", action="store_true", help="reuse no KV between requests")

    add = parser.add_argument_group("speculative decoding").add_argument
    add("--speculative-algorithm", type=str.upper, choices=["NGRAM"], help="draft by prompt lookup")
    add("--speculative-num-draft-tokens", type=count, help="positions a step (default and most: 8)")

    add = parser.add_argument_group("server").add_argument
    add("--host", type=_host, default="127.0.0.1", help="default: 127.0.0.1")
    add("--port", type=port, default=30000, help="default: 30000")
    add("--api-key", type=_api_key, help="require this bearer token or x-api-key")
    add("--served-model-name", help="the name in /v1/models (default: --model-path)")
    add("--tokenizer-path", help="a folder with the tokenizer (default: the model's)")
    add("--skip-tokenizer-init", action="store_true", help="take and return token ids only")
    add("--trust-remote-code", action="store_true", help="let the tokenizer run its own code")
    add("--chat-template", help="a Jinja file, or the name of one of SGLang's templates")
    add("--reasoning-parser", help="one of SGLang's, or none (North: cohere_command4)")
    add("--tool-call-parser", help="one of SGLang's, or none (North: cohere_command4)")
    add(
        "--sampling-defaults",
        choices=["model", "openai"],
        default="model",
        help="where chat requests get theirs (default: the model's generation_config.json)",
    )
    add("--random-seed", type=index, help="seeds the requests that bring no seed")
    add(
        "--incremental-streaming-output",
        action="store_true",
        help="stream only what is new from /generate, not all the text so far",
    )
    add("--default-chat-template-kwargs", type=_json_object, help='such as {"reasoning": false}')
    add(
        "--stream-response-default-include-usage",
        action="store_true",
        help="end streams with usage",
    )
    add("--enable-response-store", action="store_true", help="allow previous_response_id")
    add("--enable-cache-report", action="store_true", default=True, help="always on")
    add(
        "--watchdog-timeout", type=ratio, help="seconds after which a stuck process ends the server"
    )
    add("--skip-server-warmup", action="store_true", help="send no first request at the start")

    add = parser.add_argument_group("logs and metrics").add_argument
    levels = ["debug", "info", "warning", "error"]
    add("--log-level", type=str.lower, choices=levels, default="info")
    add("--log-level-http", type=str.lower, choices=levels, help="default: --log-level")
    add("--log-requests", action="store_true", help="log each request and its answer")
    add("--log-requests-level", type=int, choices=range(4), default=2, help="0 and 1 omit the text")
    add("--uvicorn-access-log-exclude-prefixes", nargs="*", default=[], help="routes not to log")
    add("--enable-metrics", action="store_true", help="serve Prometheus metrics at /metrics")
    add("--extra-metric-labels", type=_json_object, help="a JSON object of labels for all metrics")
    return parser
