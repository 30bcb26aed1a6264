import pytest
import torch

from support.kernel_bench import Bench
from support.kernel_builds import COMPILERS, Build


@pytest.fixture(scope="session", autouse=True)
def start_builds(request):
    for item in request.session.items:
        if hasattr(item, "callspec") and not item.get_closest_marker("skip"):
            for value in item.callspec.params.values():
                if isinstance(value, Build):
                    value.start()
    yield
    COMPILERS.shutdown(cancel_futures=True)


@pytest.fixture(scope="module")
def bench(request, build):
    """For the module's `build`, with its `LENGTHS` and `STEPS`."""
    build.finish()
    module, options = request.module, {"fp8_kv": build.fp8_kv, "max_positions": build.positions}
    yield Bench(build.config, module.LENGTHS, module.STEPS, **options)
    torch.cuda.empty_cache()
