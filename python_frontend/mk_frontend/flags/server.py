"""The flags that become fields of SGLang's `ServerArgs`."""

import argparse
import re

from mk_frontend.flags.parsing import index, json_object, number, ratio


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    port = number(int, "from 1 to 65535", lambda n: 0 < n < 65536)

    add = parser.add_argument_group("server").add_argument
    add("--host", type=_host, default="127.0.0.1", help="default: 127.0.0.1")
    add("--port", type=port, default=30000, help="default: 30000")
    add("--api-key", type=_api_key, help="require this bearer token or x-api-key")
    add("--served-model-name", help="the name in /v1/models (default: --model-path)")
    add("--tokenizer-path", help="a folder with the tokenizer (default: the model's)")
    add("--skip-tokenizer-init", action="store_true", help="take and return token ids only")
    add("--trust-remote-code", action="store_true", help="let the tokenizer run its own code")
    add("--chat-template", help="a Jinja file, or the name of one of SGLang's templates")
    add(
        "--allow-control-tokens",
        action="store_true",
        help="read a token's spelling in a chat as that token",
    )
    add("--reasoning-parser", help="one of SGLang's, or none (North: cohere_command4)")
    add("--tool-call-parser", help="one of SGLang's, or none (North: cohere_command4)")
    add(
        "--sampling-defaults",
        choices=["model", "openai"],
        default="model",
        help="where chat requests get theirs (default: the model's generation_config.json)",
    )
    add(
        "--preferred-sampling-params",
        type=json_object,
        help='defaults for sampling parameters, such as {"temperature": 0.6}',
    )
    add("--allow-auto-truncate", action="store_true", help="cut a request to fit the context")
    add("--random-seed", type=index, help="seeds the requests that bring no seed")
    add(
        "--incremental-streaming-output",
        action="store_true",
        help="stream only what is new from /generate, not all the text so far",
    )
    add("--default-chat-template-kwargs", type=json_object, help='such as {"reasoning": false}')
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
    add("--extra-metric-labels", type=json_object, help="a JSON object of labels for all metrics")


def _host(text: str) -> str:
    if not text:  # As from a variable that is not set. It would mean every interface.
        raise argparse.ArgumentTypeError("is empty")
    return text


def _api_key(text: str) -> str:
    if not re.fullmatch("[!-~]+( +[!-~]+)*", text):  # An empty key would leave the server open.
        raise argparse.ArgumentTypeError("must be printable ASCII, and not empty")
    return text
