"""`mk_runtime.launch_router` for `run_as_main` in a fork, where its replicas can be forks too."""

import os
import subprocess
import sys
from multiprocessing.context import ForkProcess

from setproctitle import setproctitle

from mk_runtime import launch_router
from support.forks import LikePopen, run_as_main

Popen = subprocess.Popen


class Replica(LikePopen, ForkProcess):
    def __init__(self, command, preexec_fn):
        super().__init__()
        self.command, self.preexec_fn = command, preexec_fn
        reader, self.writer = os.pipe()
        self.start()
        os.close(self.writer)
        self.stdout = os.fdopen(reader, errors="replace")

    def run(self):
        self.preexec_fn()
        setproctitle(" ".join(self.command))
        for descriptor in (1, 2):
            os.dup2(self.writer, descriptor)
        # At the fork, the thread that copies another replica's output may have held the old lock.
        sys.stderr = os.fdopen(2, "w", buffering=1)
        run_as_main(*self.command[self.command.index("-m") + 1 :])


def start(command, **options):
    if "mk_runtime.launch_server" in command:
        return Replica(command, options["preexec_fn"])
    return Popen(command, **options)


if __name__ == "__main__":
    subprocess.Popen = start
    launch_router.main(sys.argv[1:])
