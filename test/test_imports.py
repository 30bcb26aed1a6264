"""The packages depend on each other in one direction."""

import ast
import graphlib
from pathlib import Path

import pytest

from support.servers import REPOSITORY

RUNTIME = REPOSITORY / "mk_runtime"
FRONTEND = REPOSITORY / "python_frontend" / "mk_frontend"


def imports(path, root):
    """The dotted names, in parts, of all that a file imports, inside functions too."""
    package = path.relative_to(root.parent).parent.parts
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (each.name.split(".") for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) - node.level + 1] if node.level else ()
            module = node.module.split(".") if node.module else []
            yield from ([*start, *module, each.name] for each in node.names)


def find_cycle(root):
    """Among the packages and modules of any one folder, leaving out its `__init__.py`."""
    graph = {}
    for path in root.rglob("*.py"):
        own = path.relative_to(root.parent).with_suffix("").parts
        for name in imports(path, root):
            for depth, (mine, theirs) in enumerate(zip(own, name, strict=False), 1):
                if mine != theirs:
                    graph.setdefault(".".join(own[:depth]), set()).add(".".join(name[:depth]))
                    break
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return None


@pytest.mark.parametrize("root", [RUNTIME, FRONTEND], ids=lambda root: root.name)
def test_no_siblings_import_each_other_in_a_cycle(root):
    assert find_cycle(root) is None


def test_the_frontend_imports_nothing_of_the_runtime():
    packages = {name[0] for path in FRONTEND.rglob("*.py") for name in imports(path, FRONTEND)}
    assert "sglang" in packages
    assert "mk_runtime" not in packages


@pytest.mark.parametrize(
    "line",
    ["import top.a.one", "from top import a", "from ..a import one", "def f(): from .. import a"],
)
def test_a_cycle_is_found(tmp_path, line):
    files = {"a/one.py": "", "a/two.py": "from top.b.three import x", "b/four.py": line}
    for name, text in files.items():
        path = Path(tmp_path, "top", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert set(find_cycle(tmp_path / "top")) == {"top.a", "top.b"}
