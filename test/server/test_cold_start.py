"""One server's life as a user sees it, with no fork to save it from importing anything."""

import re
import signal
from pathlib import Path

import psutil

from support.servers import TIMEOUT, alive, serving, wait_until


def test_a_start_is_quiet_and_sigterm_drains_and_leaves_nothing_behind(smol_folder, tmp_path):
    log, flags = tmp_path / "log", ["--device", "cpu", "--max-total-tokens", 1024]
    with serving(smol_folder, log, *flags, "--enable-metrics", cold=True) as server:
        children = psutil.Process(server.process.pid).children()
        mapped = {region.path for child in children for region in child.memory_maps()}
        shared_files = [Path(path) for path in mapped if path.startswith("/dev/shm/sglang")]
        assert shared_files

        sampling = {"max_new_tokens": 40, "ignore_eos": True}
        stream = server.events(text="Once upon a time", sampling_params=sampling)
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        *_, last = stream
        assert len(last["output_ids"]) == 40
        assert server.process.wait(TIMEOUT) == 0
    wait_until(lambda: not alive(children))
    assert not any(path.exists() for path in shared_files)
    assert not re.search("Fixing v5|RLIMIT|UserWarning|DeprecationWarning", log.read_text())
