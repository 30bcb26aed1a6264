"""A server whose HTTP process says how many objects it has frozen by the time that it is ready."""

import gc
import sys
from unittest import mock

from mk_frontend import server
from mk_runtime import launch_server

if __name__ == "__main__":
    gc.unfreeze()  # A fork begins with its parent's.
    announce = server._announce

    def count_and_announce(*arguments):
        print(f"Frozen: {gc.get_freeze_count()}", flush=True)
        announce(*arguments)

    with mock.patch.object(server, "_announce", count_and_announce):
        launch_server.main(sys.argv[1:])
