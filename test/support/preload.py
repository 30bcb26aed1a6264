"""What the fork server imports, so that none of its forks has to."""

import gc
import importlib

gc.disable()  # Imports leave little garbage, and looking for it takes seconds.
for module in ("mk_frontend.server", "mk_frontend.engine", "mk_runtime.scheduler.process"):
    importlib.import_module(module)
gc.freeze()  # A collection in a fork would copy every page that holds one of these objects.
gc.enable()
