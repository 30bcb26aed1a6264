"""`mk_runtime.Runtime`: a server for `sgl.function` programs, as with `sglang.Runtime`."""

import atexit
from types import SimpleNamespace
from typing import Any

from sglang.lang.backend import runtime_endpoint

from mk_frontend.flags import as_flags, parse_flags
from mk_runtime.server_process import ServerProcess, free_port


class Runtime(runtime_endpoint.Runtime):
    """Takes the server's flags as keywords. Raises StartupError if it cannot start."""

    _server: ServerProcess | None = None

    def __init__(self, log_level: str = "error", launch_timeout: float = 900, **flags: Any) -> None:
        host = flags.get("host", "127.0.0.1")
        flags = {"log_level": log_level, **flags, "port": flags.get("port") or free_port(host)}
        settings = parse_flags(as_flags(flags), quiet=True).server
        self.server_args = SimpleNamespace(**settings)
        self._server = server = ServerProcess(as_flags(flags), host, settings["port"])
        atexit.register(self.shutdown)
        try:
            server.wait_until_ready(launch_timeout)
            self.endpoint = runtime_endpoint.RuntimeEndpoint(server.url, settings["api_key"])
        except BaseException:
            self.shutdown()
            raise
        self.url, self.generate_url = server.url, f"{server.url}/generate"
        self.pid: int | None = server.pid

    def get_tokenizer(self) -> Any:
        from mk_frontend.sglang_compat.tokenizer_loader import load_tokenizer

        folder = self.endpoint.model_info["tokenizer_path"]
        return load_tokenizer(folder, self.server_args.trust_remote_code)

    def shutdown(self) -> None:
        if self._server is not None:
            self._server.stop()
        self._server = self.pid = None
