import re

from support.checkpoints import small_checkpoint
from support.servers import serving


def test_a_start_without_a_warm_up_still_freezes_what_was_imported(tmp_path):
    flags = ["--skip-tokenizer-init", "--device", "cpu", "--max-total-tokens", 1024]
    flags += ["--skip-server-warmup"]
    with serving(small_checkpoint(), tmp_path / "log", *flags, module="support.freezing_server"):
        log = (tmp_path / "log").read_text()
    assert int(re.search(r"Frozen: (\d+)", log)[1]) > 100_000
    assert "Traceback" not in log
