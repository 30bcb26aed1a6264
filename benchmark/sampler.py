"""Measures, on the GPU's clock, the time between two forward passes: sampler, gaps and host."""

import argparse
import ctypes
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import torch

from mk_runtime.decode.device import CudaDevice
from mk_runtime.decode.interface import Row
from mk_runtime.decode.threaded import ThreadedDecoder
from mk_runtime.jit import build_library
from mk_runtime.megakernel.kernel import Megakernel
from mk_runtime.sampling.params import Penalties, Sampling
from mk_runtime.sizes import PAGE_TOKENS

BATCHES = (1, 8, 32)
STEPS = 200
TABLE_PAGES = 4096
SETTINGS = {
    "greedy": Sampling(),
    "temperature 1": Sampling(1.0),
    "top-p 0.95": Sampling(1.0, top_p=0.95),
    "top-k 50": Sampling(1.0, top_k=50),
    "top-k 2": Sampling(1.0, top_k=2),
    "min-p 0.05": Sampling(1.0, min_p=0.05),
    "all three filters": Sampling(0.7, top_p=0.8, top_k=20, min_p=0.05),
}
CASES = {name: [setting] for name, setting in SETTINGS.items()} | {
    "mixed": list(SETTINGS.values())[::-1],
    "greedy, 5 top logprobs": [Sampling(top_logprobs=5)],
    "greedy, 32 top logprobs": [Sampling(top_logprobs=32)],
}
PENALTIES = Penalties(frequency_penalty=0.5, counts=Counter(range(1000)))
EXTRAS: dict[str, dict[str, Any]] = {
    "penalties": {"penalties": PENALTIES},
    "256 scored tokens": {"sampling": Sampling(scored_tokens=tuple(range(256)))},
}
SPREADS = {"peaked": 5.0, "flat": 0.01}


class IdleForward:
    """Leaves the logits as they are."""

    def __init__(self, vocabulary: int) -> None:
        self.max_columns = columns = max(BATCHES)
        self.max_positions = 1
        self.logits = torch.zeros(columns, vocabulary, device="cuda")
        self.tokens = torch.zeros(columns, dtype=torch.int32, device="cuda")
        self.positions = torch.zeros_like(self.tokens)
        self.page_tables = self.tokens.new_zeros(2, columns, TABLE_PAGES)
        pool = torch.empty(1, 2, 2)  # One layer of two empty pages.
        self.pools = SimpleNamespace(tensors=[pool, pool])
        self._clock = torch.zeros(3, dtype=torch.int64, device="cuda")
        self._clock_address = ctypes.c_void_p(self._clock.data_ptr())
        source = Path(__file__).with_name("sampler_gaps.cu")
        self._library = ctypes.CDLL(str(build_library(source, {}).path))
        self._table = (ctypes.c_void_p * 3)()
        check(self._library.bind_forward(self._table, self._clock_address))
        self.forward_address = ctypes.addressof(self._table)

    def launch(self) -> None:
        check(self._library.launch(self._clock_address, 1, 1, None))

    def take_mean_gap(self) -> float:
        """In microseconds."""
        steps, _, between_steps = self._clock.tolist()
        self._clock.zero_()
        return between_steps / (steps - 1) / 1000


def check(status: int) -> None:
    if status:
        raise RuntimeError(f"CUDA error {status}")


def make_rows(settings: Sequence[Sampling], batch: int, position: int = 0) -> list[Row]:
    pages = [1] * ((position + STEPS - 1) // PAGE_TOKENS + 1)
    samplings = (replace(settings[row % len(settings)], seed=row) for row in range(batch))
    return [Row(0, position, STEPS, frozenset(), s, [pages, pages]) for s in samplings]


def serve(decoder: ThreadedDecoder, rows: Sequence[Row]) -> float:
    """Decode the rows to their end. Returns the microseconds that `resume` took."""
    start = time.perf_counter()
    decoder.resume(rows)
    resumed = time.perf_counter()
    owed = len(rows) * STEPS
    while owed:
        owed -= len(decoder.poll(1))
    decoder.park()
    return (resumed - start) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocabulary", type=int, default=262_144)
    forward = IdleForward(parser.parse_args().vocabulary)
    decoder = ThreadedDecoder(CudaDevice(cast(Megakernel, forward)))
    serve(decoder, make_rows(CASES["mixed"], max(BATCHES)))
    longest = make_rows(CASES["greedy"], 1, TABLE_PAGES * PAGE_TOKENS - STEPS)
    print(f"{torch.cuda.get_device_name()}, microseconds")
    print(f"resume with one row of 256K: {serve(decoder, longest):.0f}")
    forward.take_mean_gap()
    for _ in range(STEPS):
        forward.launch()
    print(f"between bare forward passes: {forward.take_mean_gap():.1f}")

    for shape, spread in SPREADS.items():
        forward.logits.normal_(std=spread)
        print(f"\n{shape + ' logits, batch':26}", *(f"{batch:8}" for batch in BATCHES))
        for name, settings in CASES.items():
            gaps = []
            for batch in BATCHES:
                serve(decoder, make_rows(settings, batch))
                gaps.append(forward.take_mean_gap())
            print(f"{name:26}", *(f"{gap:8.1f}" for gap in gaps))
    print(f"\n{'greedy, batch':26}", *(f"{batch:8}" for batch in BATCHES))
    for name, extra in EXTRAS.items():
        gaps = []
        for batch in BATCHES:
            serve(decoder, [replace(row, **extra) for row in make_rows(CASES["greedy"], batch)])
            gaps.append(forward.take_mean_gap())
        print(f"{name:26}", *(f"{gap:8.1f}" for gap in gaps))
    decoder.close()


if __name__ == "__main__":
    main()
