"""SGLang's flags that we do not honour. Whatever is not listed here is refused by name."""

import difflib
import fnmatch
import re
from collections.abc import Iterable, Sequence

from mk_frontend.errors import StartupError

# Accepted with the one value that describes this engine.
FIXED = {
    "--dp-size": "1",
    "--ep-size": "1",
    "--grammar-backend": "xgrammar",
    "--model-impl": "auto",
    "--nnodes": "1",
    "--node-rank": "0",
    "--pp-size": "1",
    "--tokenizer-mode": "auto",
    "--tp-size": "1",
}
ALIASES = {
    "--data-parallel-size": "--dp-size",
    "--dp": "--dp-size",
    "--ep": "--ep-size",
    "--expert-parallel-size": "--ep-size",
    "--pipeline-parallel-size": "--pp-size",
    "--tensor-parallel-size": "--tp-size",
    "--tp": "--tp-size",
}

# These tune parts that this engine does not have, or change only speed and logging.
IGNORED = (
    # Kernels and graphs
    "--*attention-backend", "--*cuda-graph*", "--*cudagraph*", "--*torch-compile*",
    "--*-gemm-backend", "--*flashinfer*", "--triton-*", "--moe-runner-backend",
    "--sampling-backend", "--*shared-experts-fusion", "--*enable-fused-*",
    # Links between GPUs
    "--*nccl*", "--*all-reduce", "--dist-*", "--enable-p2p-check", "--enable-symm-mem",
    # Scheduling and paging
    "--disable-chunked-prefix-cache", "--disable-hybrid-swa-memory", "--disable-overlap-schedule",
    "--enable-mixed-chunk", "--max-prefill-tokens", "--num-continuous-decode-steps", "--page-size",
    "--radix-eviction-policy", "--schedule-conservativeness", "--schedule-policy",
    "--scheduler-recv-interval", "--sleep-on-idle", "--stream-interval",
    "--hicache-host-memory-*", "--hicache-io-backend", "--hicache-mem-layout",
    "--hicache-write-policy", "--hicache-storage-prefetch-*",
    # Drafts, which are one chain here
    "--speculative-ngram-*",
    # Processes, loading and logging
    "--*tokenizer-worker-num", "--soft-watchdog-timeout", "--weight-loader-*",
    "--model-loader-extra-config", "--decode-log-interval", "--show-time-cost",
)  # fmt: skip

HINTS = {"--dp-size": " For one replica a GPU, use python -m mk_runtime.launch_router."}


def check_other_flags(words: Sequence[str], ours: Iterable[str]) -> list[str]:
    """Takes what our parser left over, and returns the names of the flags that are ignored."""
    ignored: list[str] = []
    refused: list[str] = []
    for name, value in _flags(words):
        if name in FIXED and value != FIXED[name]:
            raise StartupError(
                f"{name} {value} is not supported: it must be {FIXED[name]}.{HINTS.get(name, '')}"
            )
        if name not in FIXED:
            is_ignored = any(fnmatch.fnmatchcase(name, pattern) for pattern in IGNORED)
            (ignored if is_ignored else refused).append(name)
    if refused:
        known = [*ours, *FIXED, *ALIASES, *(name for name in IGNORED if "*" not in name)]
        near = [each for name in refused for each in difflib.get_close_matches(name, known, 1, 0.8)]
        hint = f"did you mean {', '.join(near)}?" if near else "see --help"
        raise StartupError(f"This server does not support {', '.join(refused)} ({hint}).")
    return ignored


def _flags(words: Sequence[str]) -> list[tuple[str, str]]:
    groups: list[list[str]] = []
    for word in words:
        if re.match(r"--?[A-Za-z]", word) or not groups:
            groups.append(word.split("=", 1))
        else:
            groups[-1].append(word)
    return [(ALIASES.get(name, name), " ".join(values)) for name, *values in groups]
