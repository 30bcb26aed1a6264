"""`mk_runtime.Engine`: generation inside a Python program, as with `sglang.Engine`."""

from typing import Any

from mk_frontend.engine import OfflineEngine
from mk_frontend.flags import as_flags, parse_flags
from mk_runtime.startup import prepare


class Engine(OfflineEngine):
    """Takes the server's flags as keywords. Raises StartupError if it cannot start."""

    def __init__(self, **flags: Any) -> None:
        super().__init__(*prepare(parse_flags(as_flags({"log_level": "error", **flags}))))
