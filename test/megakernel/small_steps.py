"""Steps on a small shape, as a process of its own: for the sanitizer, and for a trap."""

import sys
from dataclasses import replace

from mk_runtime.errors import DeviceFault
from mk_runtime.megakernel.build import build_kernels
from mk_runtime.megakernel.kernel import Megakernel
from mk_runtime.megakernel.launcher import Launcher
from mk_runtime.megakernel.schedule import BATCH_SIZES
from mk_runtime.megakernel.tasks import Op, Wait
from mk_runtime.megakernel.tools.synthetic import load_batch
from support.kernel_rig import SMALL, SMALL_SEQUENTIAL, Rig

LENGTHS = [700, 0, 63, 149, 5000, *range(17, 17 * 28, 17)]


def small_kernel(config=SMALL, **options):
    rig = Rig(config, LENGTHS, steps=1)
    kernel = Megakernel(rig.spec, rig.weights, rig.pools, rig.max_context, **options)
    load_batch(kernel.state, rig.contexts)
    kernel.tokens.copy_(rig.tokens[:, 0])
    return kernel


def every_size():
    for config in (SMALL, SMALL_SEQUENTIAL):
        kernel = small_kernel(config, timeout=60)
        for columns in BATCH_SIZES:
            kernel.launch(columns)
            kernel.synchronize()
            assert kernel.logits[:columns].isfinite().all() and kernel.logits[columns - 1].any()
    print("every size ran")


def wrong_count():
    kernel = small_kernel(timeout=0.2)
    schedule = kernel.launcher(1).schedule
    placed = list(schedule.placed)
    at = next(i for i, (sm, task) in enumerate(placed) if (sm, task.op) == (3, Op.DOWN))
    sm, task = placed[at]
    counter, arrivals = task.input
    placed[at] = sm, task._replace(input=Wait(counter, arrivals + 1))
    index = schedule.by_sm()[sm].index(task)
    reached = f"{arrivals} of {arrivals + 1}"
    print(f"SM 3, task {index} timed out on counter {counter}, which reached {reached}")
    (library,) = build_kernels(kernel.geometry, [1])
    broken = Launcher(library, replace(schedule, placed=tuple(placed)), kernel.operands)
    broken.launch(1)
    try:
        kernel.synchronize()
    except DeviceFault as fault:
        print(fault)


if __name__ == "__main__":
    {"every_size": every_size, "wrong_count": wrong_count}[sys.argv[1]]()
