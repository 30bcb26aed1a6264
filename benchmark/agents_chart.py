"""Draw throughput and the time to the first token against the number of agents."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmark.chart import measured_rows


def label(results: dict[str, Any]) -> str:
    weights = "FP8" if results["quantization"] else "BF16"
    kv = "FP8" if results["kv_cache_dtype"] == "fp8_e4m3" else "BF16"
    settings = results["settings"]
    pause = "10" if settings["real_pauses"] else settings["tool_seconds"]
    return f"{weights} weights, {kv} KV, pauses of {pause} s"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.agents_chart", description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", help="the JSON of benchmark.agents")
    parser.add_argument("output", type=Path, help="an .svg or .png file")
    args = parser.parse_args()

    figure = Figure(figsize=(11, 3.8), layout="constrained")
    rate = figure.add_subplot(1, 2, 1, title="Throughput", ylabel="Output tokens a second")
    wait = figure.add_subplot(1, 2, 2, title="First token, median", ylabel="Seconds")
    for path in args.runs:
        try:
            results = json.loads(path.read_bytes())
            rows = {int(case.split("x")[0]): row for case, row in measured_rows(results).items()}
            rates = [row["output_tokens_per_second"] for row in rows.values()]
            waits = [row["first_token_ms"]["median"] / 1e3 for row in rows.values()]
        except (OSError, ValueError, LookupError, TypeError) as error:
            parser.error(f"cannot read {path}: {error!r}")
        rate.plot(list(rows), rates, "o-", label=label(results))
        wait.plot(list(rows), waits, "o-")
    figure.suptitle(f"Agents at 120K on North Mini Code's shape, random weights, {results['card']}")
    for axes in rate, wait:
        axes.set(xlabel="Agents", ylim=(0, None), xticks=[1, 2, 4, 8, 12, 16])
        axes.spines[["top", "right"]].set_visible(False)
    rate.legend(frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(args.output)


if __name__ == "__main__":
    main()
