"""Time one forward pass on random weights and random KV, without a server, and list its kernels.

A case is NEW or NEW+CACHED, such as 850+120000. All of its new tokens go into one chunk.
"""

import argparse
import json
import random
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from benchmark.first_token import Case, parse_cases
from mk_runtime.cache.pools import KvPools
from mk_runtime.cache.states import SequenceState
from mk_runtime.errors import StartupError
from mk_runtime.forward.model import Chunk, Forward
from mk_runtime.megakernel.tools.synthetic import make_contexts, pages_needed, random_pools
from mk_runtime.models.config import spec_from_config
from mk_runtime.models.dummy import dummy_weights

NORTH = Path(__file__).parent.parent / "test" / "data" / "north-mini-code.json"
TABLE = "200+8000,850+120000,1K,8K"
REPEATS = 5
LISTED_KERNELS = 10


def measure(forward: Forward, pools: KvPools, case: Case) -> dict[str, Any]:
    [context] = make_contexts(pools, [case.cached], case.new)
    tokens = random.choices(range(pools.spec.vocab_size), k=case.new)

    def run() -> tuple[float, float]:
        state = SequenceState(context.slot, case.cached)
        chunk = Chunk(tokens, case.cached, context.pages, only_last=True, state=state)
        start = time.perf_counter()
        forward.logits(forward.hidden([chunk]))
        launched = time.perf_counter()
        torch.cuda.synchronize()
        return launched - start, time.perf_counter() - start

    _, first = run()
    launching, whole = zip(*(run() for _ in range(REPEATS)), strict=True)
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        run()
    kernels: defaultdict[str, float] = defaultdict(float)
    for event in profiler.key_averages():
        kernels[event.key.removeprefix("void ").partition("<")[0]] += event.device_time_total / 1e3
    longest = sorted(kernels.items(), key=lambda kernel: -kernel[1])[:LISTED_KERNELS]
    return {
        "case": case.name,
        "pass_ms": round(statistics.median(whole) * 1e3, 1),
        "first_pass_ms": round(first * 1e3, 1),
        "launching_ms": round(statistics.median(launching) * 1e3, 1),
        "all_kernels_ms": round(sum(kernels.values()), 1),
        "kernels_ms": {name: round(ms, 1) for name, ms in longest},
    }


def build(config: Path, fp8: bool, cases: list[Case]) -> tuple[Forward, KvPools]:
    spec = spec_from_config(json.loads(config.read_bytes()), fp8)
    if not torch.cuda.is_available():
        raise StartupError("This benchmark needs a CUDA device.")
    device = torch.device("cuda:0")
    needs = [pages_needed(spec, [case.cached], case.new) for case in cases]
    pages = [max(counts) for counts in zip(*needs, strict=True)]
    pools = random_pools(spec, pages, torch.bfloat16, device)
    forward = Forward(spec, dummy_weights(spec, torch.bfloat16, device), pools)
    forward.warm_up(max(case.new for case in cases))
    return forward, pools


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.prefill", description=__doc__)
    add = parser.add_argument
    add("--config", type=Path, default=NORTH, help="a model's config.json (default: North's)")
    add("--quantization", choices=["fp8"], help="as for the server")
    add("--cases", type=parse_cases, default=TABLE, help=f"default: {TABLE}")
    args = parser.parse_args()
    try:
        forward, pools = build(args.config, args.quantization == "fp8", args.cases)
        for case in args.cases:
            print(json.dumps(measure(forward, pools, case)), flush=True)
    except (StartupError, OSError, json.JSONDecodeError, torch.OutOfMemoryError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
