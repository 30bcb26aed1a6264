"""`python -m mk_runtime.launch_server --model-path MODEL`; see `--help`."""

import signal
import sys
from collections.abc import Sequence

from mk_frontend import preflight
from mk_frontend.flags import parse_flags
from mk_runtime.errors import StartupError
from mk_runtime.startup import prepare


def main(argv: Sequence[str]) -> None:
    try:
        flags = parse_flags(argv)
        preflight.check_address(flags.server["host"], flags.server["port"])
        options, settings, scheduler = prepare(flags)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # Until there are requests to drain.
        print("Importing SGLang and PyTorch.", file=sys.stderr)
        from mk_frontend.server import serve

        serve(options, settings, scheduler)
    except StartupError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main(sys.argv[1:])
