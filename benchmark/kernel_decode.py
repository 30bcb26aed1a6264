"""Measure the bare megakernel loop on random weights and random KV, without sampler or server.

A case is BATCHxCONTEXT, such as 8x8K or 1x100K+7x1K.
Every column gets a new random token each step.
With several positions, a step verifies a draft for each row, and the rate is that of accepting all.
"""

import argparse
import json
import sys
from itertools import product
from pathlib import Path
from typing import Any

import torch

from benchmark.cases import TABLE, Case, parse_cases
from mk_runtime.errors import StartupError
from mk_runtime.megakernel.kernel import Megakernel
from mk_runtime.megakernel.support import why_unsupported
from mk_runtime.megakernel.tools.synthetic import (
    first_experts,
    load_batch,
    make_contexts,
    pages_needed,
    place_drafts,
    random_pools,
)
from mk_runtime.megakernel.tools.timeline import Timeline
from mk_runtime.models.bandwidth import BANDWIDTH, step_bytes, uniform_distinct_experts
from mk_runtime.models.config import spec_from_config
from mk_runtime.models.dummy import dummy_weights
from mk_runtime.sizes import MAX_COLUMNS, MAX_POSITIONS

NORTH = Path(__file__).parent.parent / "test" / "data" / "north-mini-code.json"
SETTLING_STEPS = 16
KV_DTYPES = {"auto": torch.bfloat16, "fp8_e4m3": torch.float8_e4m3fn}


def measure(kernel: Megakernel, case: Case, steps: int, positions: int) -> dict[str, Any]:
    spec, batch = kernel.pools.spec, len(case.contexts)
    columns, room = batch * positions, (SETTLING_STEPS + steps + 1) * positions
    load_batch(kernel.state, make_contexts(kernel.pools, case.contexts, room), kernel.journals)
    place_drafts(kernel.state, [positions] * batch)
    tokens = torch.randint(spec.vocab_size, (SETTLING_STEPS + steps, columns)).to(kernel.tokens)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for step, step_tokens in enumerate(tokens):
        if step == SETTLING_STEPS:
            kernel.state.expert_usage.zero_()
            start.record()
        kernel.tokens[:columns] = step_tokens
        kernel.launch(batch, positions)
        kernel.positions[:columns].add_(positions)
    end.record()
    kernel.synchronize()

    seconds = start.elapsed_time(end) / 1e3 / steps
    layers, experts = kernel.expert_usage().get(columns, (1, 0))
    contexts = [context + (SETTLING_STEPS + steps // 2) * positions for context in case.contexts]
    kv_bytes = kernel.pools.groups[0].dtype.itemsize
    fastest = step_bytes(spec, contexts, experts / layers, kv_bytes) / BANDWIDTH
    return {
        "case": case.name,
        "batch": batch,
        "positions": positions,
        "step_ms": round(seconds * 1e3, 3),
        "tokens_per_second": round(columns / seconds, 1),
        "distinct_experts": round(experts / layers, 1),
        "distinct_experts_if_uniform": round(uniform_distinct_experts(spec, columns), 1),
        "limit_tokens_per_second": round(columns / fastest, 1),
        "share_of_limit": round(fastest / seconds, 3),
    }


def build(args: argparse.Namespace) -> Megakernel:
    spec = spec_from_config(json.loads(args.config.read_bytes()), args.quantization == "fp8")
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    if reason := why_unsupported(spec, torch.bfloat16, device):
        raise StartupError(f"The megakernel cannot run: {reason}.")
    steps = (SETTLING_STEPS + args.steps + 1) * max(args.positions)
    needs = [pages_needed(spec, case.contexts, steps) for case in args.cases]
    pages = [max(counts) for counts in zip(*needs, strict=True)]
    return Megakernel(
        spec,
        dummy_weights(spec, torch.bfloat16, device),
        random_pools(spec, pages, KV_DTYPES[args.kv_cache_dtype], device),
        max(max(case.contexts) for case in args.cases) + steps,
        max(len(case.contexts) for case in args.cases) * max(args.positions),
        max_positions=max(args.positions),
        allowed_experts=first_experts(spec, args.expert_pool, device) if args.expert_pool else None,
        timeline=args.trace is not None,
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.kernel_decode", description=__doc__)
    add = parser.add_argument
    add("--config", type=Path, default=NORTH, help="a model's config.json (default: North's)")
    add("--quantization", choices=["fp8"], help="as for the server")
    add("--kv-cache-dtype", choices=KV_DTYPES, default="auto", help="as for the server")
    add("--cases", type=parse_cases, default=TABLE, help=f"default: {TABLE}")
    add("--steps", type=int, default=256, help="steps to time in each case (default: 256)")
    drafts = range(1, MAX_POSITIONS + 1)
    add("--positions", type=int, nargs="+", choices=drafts, default=[1], help="of a row in a step")
    add("--expert-pool", type=int, metavar="N", help="route to the first N experts only")
    add("--trace", type=Path, metavar="FOLDER", help="write each case's timeline, at some cost")
    add("--output", type=Path, help="write the results here as JSON")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be positive")
    if any(len(case.contexts) * max(args.positions) > MAX_COLUMNS for case in args.cases):
        parser.error(f"--cases: a batch has at most {MAX_COLUMNS} rows times positions")
    for folder in args.trace, args.output and args.output.parent:
        if folder and not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    try:
        kernel = build(args)
    except (StartupError, OSError, json.JSONDecodeError) as error:
        sys.exit(f"Error: {error}")

    rows = []
    for case, positions in product(args.cases, args.positions):
        rows.append(measure(kernel, case, args.steps, positions))
        print(json.dumps(rows[-1]), flush=True)
        if args.trace:
            timeline = Timeline.record(kernel, len(case.contexts), positions)
            suffix = f"-{positions}-positions" if positions > 1 else ""
            timeline.write_trace(args.trace / f"{case.name}{suffix}.json")
            print(timeline.table(), flush=True)
    if args.output:
        card = torch.cuda.get_device_name()
        results = {"card": card, "expert_pool": args.expert_pool, "rows": rows}
        args.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
