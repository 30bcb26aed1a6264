import pytest

from support.real_models import SMOL, SMOL_REVISION, download_smol
from support.servers import serving


@pytest.fixture(scope="session")
def smol_folder():
    return download_smol()


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    """SmolLM2, started by its hub name. Tests share it, so each must leave it idle."""
    log = tmp_path_factory.mktemp("smol") / "log"
    flags = ["--device", "cpu", "--dtype", "float32", "--max-total-tokens", 8192]
    with serving(SMOL, log, *flags, "--revision", SMOL_REVISION, "--enable-metrics") as server:
        yield server
