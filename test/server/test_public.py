"""What release 0.1.0 offered still stands. `released.json` was recorded from that release."""

import json
import pkgutil
import re

import requests

from mk_frontend.flags import build_parser
from support.replies import observed_names
from support.servers import REPOSITORY

RELEASED = json.loads((REPOSITORY / "test/data/released.json").read_text())
PAGE = (REPOSITORY / "docs/public-interface.md").read_text()


def test_flags():
    assert set(RELEASED["flags"]) <= build_parser().flags().keys()


def test_routes(smol):
    for route in RELEASED["routes"]:
        # A served route refuses this method, and any other route is not found.
        assert requests.request("TRACE", smol.url + route.replace("*", "x")).status_code == 405


def test_reply_fields_and_metrics(smol):
    observed = observed_names(smol)
    missing = {route: set(RELEASED[route]) - names for route, names in observed.items()}
    assert {route: names for route, names in missing.items() if names} == {}


def test_commands_and_classes():
    modules = set(re.findall(r"python -m (mk_runtime\.\w+)", PAGE))
    assert len(modules) == 3
    assert all(callable(pkgutil.resolve_name(f"{module}:main")) for module in modules)
    for name in ("Engine", "Runtime"):
        (cell,) = re.findall(rf"^\| `{name}` \| (.*) \|$", PAGE, re.MULTILINE)
        public = pkgutil.resolve_name(f"mk_runtime:{name}")
        for method in re.findall(r"`(\w+)`", cell):
            assert getattr(public, method).__name__ == method  # A refusal has another name.
