import pytest

from mk_runtime.models.hub import model_folder
from support.servers import serving

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def smol_folder():
    return model_folder(SMOL, weights=True)


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    """SmolLM2, started by its hub name. Tests share it, so each must leave it idle."""
    log = tmp_path_factory.mktemp("smol") / "log"
    flags = ["--device", "cpu", "--dtype", "float32", "--max-total-tokens", 8192]
    with serving(SMOL, log, *flags, "--enable-metrics") as server:
        yield server
