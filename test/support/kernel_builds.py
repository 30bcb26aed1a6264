"""Compiles the kernels that GPU tests need side by side, while the earlier tests already run."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import torch

from mk_runtime.megakernel.build import build_kernels
from mk_runtime.megakernel.schedule import BATCH_SIZES
from mk_runtime.megakernel.support import device_geometry
from mk_runtime.models.config import spec_from_config

COMPILERS = ThreadPoolExecutor(len(os.sched_getaffinity(0)))


@dataclass
class Build:
    """As a fixture's parameter, it is started as soon as the tests are collected."""

    config: dict
    positions: int = 1
    fp8_kv: bool = False
    compiles: list = field(default_factory=list)

    def start(self):
        if not self.compiles:
            card = device_geometry(spec_from_config(self.config), torch.device("cuda:0"))
            geometry = replace(card, positions=self.positions, fp8_kv=self.fp8_kv)
            self.compiles = [COMPILERS.submit(build_kernels, geometry, [n]) for n in BATCH_SIZES]

    def finish(self):
        for compiling in self.compiles:
            compiling.result()
