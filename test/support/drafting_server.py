"""A server that drafts whenever it can. Measured step times would depend on the machine's load."""

import sys
from unittest import mock

from mk_runtime import launch_server
from mk_runtime.runner.model_runner import ModelRunner
from mk_runtime.sizes import MAX_COLUMNS

if __name__ == "__main__":
    with mock.patch.object(ModelRunner, "time_steps", return_value={1: 0.1, MAX_COLUMNS: 0.2}):
        launch_server.main(sys.argv[1:])
