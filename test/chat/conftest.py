import pytest

from support.chat_dialects import DIALECTS
from support.chat_families import FAMILIES
from support.chat_rig import rig_of

QUICK_FAMILIES = ("stand-in", "qwen3", "qwen3-coder", "llama-3.1")


def pytest_itemcollected(item):
    """`make test-fast` takes one family of each format."""
    params = getattr(getattr(item, "callspec", None), "params", {})
    if "api" in params and params.get("name", "stand-in") not in QUICK_FAMILIES:
        item.add_marker(pytest.mark.slow)


@pytest.fixture(params=DIALECTS, ids=repr)
def api(request):
    """Each of the three routes, streamed and not."""
    return request.param


@pytest.fixture(params=FAMILIES)
def name(request):
    """Of a family. A test narrows it with `parametrize`."""
    return request.param


@pytest.fixture
def family(name):
    return FAMILIES[name]


@pytest.fixture
def rig(name, family):
    rig = rig_of(name)
    rig.will_say(family.writes("Hm.", "Done."))
    return rig
