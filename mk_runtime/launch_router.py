"""One server a GPU, behind SGLang's cache-aware router.

All flags of `mk-runtime serve` apply. --host and --port are the router's, and --router-X
gives sglang-router its flag --X.
"""

import importlib.util
import json
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack

from mk_frontend import preflight
from mk_frontend.direct import open_direct
from mk_frontend.flags import expand_config, parse_flags
from mk_frontend.flags.parsing import Parser
from mk_runtime.errors import StartupError
from mk_runtime.server_process import ServerProcess, base_url, free_port, stop, tie_to_this_process

LOOPBACK = "127.0.0.1"
QUIET_HEALTH_CHECKS = "--uvicorn-access-log-exclude-prefixes=/ready"
ROUTER_DEFAULTS = [
    "--policy=cache_aware",
    # A shared system prompt draws every agent to one replica, until it is this many requests ahead.
    "--balance-abs-threshold=8",
    "--worker-startup-check-interval=1",
    # The breaker counts a 400 as a failure, so one client's bad requests would shut out all others.
    "--disable-circuit-breaker",
    # A dead replica is noticed within about 3 s, and its requests are retried for about 10 s.
    "--health-check-endpoint=/ready",
    "--health-check-interval-secs=1",
    "--health-failure-threshold=2",
    "--retry-max-retries=9",
    "--retry-initial-backoff-ms=200",
    f"--prometheus-host={LOOPBACK}",
    "--log-level=warn",
]


def main(argv: Sequence[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        with ExitStack() as processes:
            _launch(argv, processes)
    except StartupError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _launch(argv: Sequence[str], processes: ExitStack) -> None:
    parser = Parser(prog="mk-runtime router", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--dp-size", "--data-parallel-size", "--dp", type=int, required=True, help="how many")
    add("--gpu-id-step", type=int, default=1, help="between GPUs, from --base-gpu-id on")
    own, rest = parser.parse_known_args(expand_config(argv))
    if min(own.dp_size, own.gpu_id_step) < 1:
        raise StartupError("--dp-size and --gpu-id-step must be positive.")
    router_flags, server_flags = _split(rest)
    flags = parse_flags(server_flags, quiet=True)
    host, port, api_key = (flags.server[name] for name in ("host", "port", "api_key"))
    if importlib.util.find_spec("sglang_router") is None:
        raise StartupError('The router is not installed: pip install "mk-runtime[router]".')
    _check_router_flags(router_flags)
    preflight.check_address(host, port)

    replicas = []
    for index in range(own.dp_size):
        gpu, own_port = flags.options.gpu_id + index * own.gpu_id_step, free_port(LOOPBACK)
        place = [f"--base-gpu-id={gpu}", f"--host={LOOPBACK}", f"--port={own_port}"]
        words = [QUIET_HEALTH_CHECKS, *server_flags, *place]
        replicas.append(ServerProcess(words, LOOPBACK, own_port, label=f"[{index}] "))
        processes.callback(replicas[-1].stop)
    for replica in replicas:
        replica.wait_until_ready(float("inf"))

    command = [sys.executable, "-m", "sglang_router.launch_router", *ROUTER_DEFAULTS]
    command += [f"--host={host}", f"--port={port}", f"--prometheus-port={free_port(LOOPBACK)}"]
    command += [f"--api-key={api_key}"] if api_key else []
    command += [*router_flags, "--worker-urls", *(replica.url for replica in replicas)]
    router = subprocess.Popen(command, preexec_fn=tie_to_this_process())
    processes.callback(stop, router)
    try:
        _watch(router, replicas, base_url(host, port))
    except SystemExit:  # SIGTERM, on which the router lets its open requests finish.
        router.terminate()
        router.wait()
        raise


def _split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The router's flags without their prefix, and the servers' flags."""
    router: list[str] = []
    server: list[str] = []
    owner = server
    for word in words:
        if word.startswith("--"):
            owner = router if word.startswith("--router-") else server
            word = word.replace("--router-", "--", 1) if owner is router else word
        owner.append(word)
    return router, server


def _check_router_flags(words: Sequence[str]) -> None:
    from sglang_router.router_args import RouterArgs

    parser = Parser(add_help=False)
    RouterArgs.add_cli_args(parser, use_router_prefix=False)
    try:
        parser.parse_args(words)
    except StartupError as error:
        raise StartupError(f"In the flags that begin with --router-: {error}") from None


def _watch(router: subprocess.Popen[bytes], replicas: list[ServerProcess], url: str) -> None:
    """Serves for as long as the router and one replica live."""
    announced = False
    while router.poll() is None:
        for replica in [each for each in replicas if not each.running]:
            replicas.remove(replica)
            print(f"The replica at {replica.url} ended; {len(replicas)} left.", file=sys.stderr)
        if not replicas:
            raise StartupError("Every replica has ended.")
        if not announced and (announced := _healthy_workers(url) >= len(replicas)):
            print(f"Router ready at {url}, with {len(replicas)} replicas.", flush=True)
        time.sleep(0.5)
    raise StartupError(f"The router ended with status {router.returncode}.")


def _healthy_workers(url: str) -> int:
    try:
        with open_direct(f"{url}/readiness", timeout=5) as answer:
            return json.load(answer)["healthy_workers"]
    except OSError:
        return 0


if __name__ == "__main__":
    main(sys.argv[1:])
