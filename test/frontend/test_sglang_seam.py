"""Only `sglang_compat` reaches into SGLang, and only as its table says."""

import ast
import functools
import graphlib
import importlib.metadata
import re
from pathlib import Path

import pytest

from mk_frontend.errors import StartupError
from mk_frontend.sglang_compat import table

ROOT = Path(__file__).parents[2]
FRONTEND = ROOT / "python_frontend" / "mk_frontend"
SEAM = FRONTEND / "sglang_compat"
SOURCES = sorted([*FRONTEND.rglob("*.py"), *(ROOT / "mk_runtime").rglob("*.py")])
SGLANG = Path(importlib.metadata.distribution("sglang").locate_file("sglang"))


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def root_of(node):
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return getattr(node, "id", None)


def last_name(node):
    while isinstance(node, ast.Subscript):
        node = node.value
    return getattr(node, "attr", None) or node.id


@functools.cache
def private_members(module):
    """Those of one of SGLang's modules, which our subclasses and its objects may have."""
    path = SGLANG.parent.joinpath(*module.split(".")).with_suffix(".py")
    text = path.read_text() if path.is_file() else ""
    return set(re.findall(r"(?:def |self\.)(_[a-z]\w*)", text))


def reaches(source):
    """The names in SGLang that this source writes to, overrides, or uses though private."""
    nodes = list(ast.walk(ast.parse(source)))
    theirs, modules, found = set(), set(), set()
    for node in nodes:
        match node:
            case ast.ImportFrom(str(module), names) if module.split(".")[0] == "sglang":
                theirs |= {each.asname or each.name for each in names}
                modules |= {module, *(f"{module}.{each.name}" for each in names)}
                found |= {each.name for each in names if is_private(each.name)}
            case ast.Import([ast.alias(name, alias)]) if name.split(".")[0] == "sglang":
                theirs.add(alias or "sglang")
                modules.add(name)
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(alias)], value) if root_of(value) in theirs:
                theirs.add(alias)

    owners = {f"sglang.srt.{row[0].partition(':')[0]}" for row in table.rows()}
    private = set().union(*map(private_members, modules | owners))
    ours = {node.name for node in nodes if isinstance(node, ast.ClassDef)}
    for node in nodes:
        match node:
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                found |= {last_name(node)} if root_of(node) in theirs else set()
            case ast.Call(ast.Name("setattr"), [owner, name, _]) if root_of(owner) in theirs:
                found.add(getattr(name, "value", "setattr"))
            case ast.Attribute(owner, name) if is_private(name):
                is_ours = root_of(owner) in {"self", "os", *ours} and isinstance(owner, ast.Name)
                if root_of(owner) in theirs or (name in private and not is_ours):
                    found.add(name)
            case ast.ClassDef(bases=bases) if any(root_of(b) in theirs | BASES for b in bases):
                for inner in ast.walk(node):
                    name = getattr(inner, "attr", None) or getattr(inner, "name", None)
                    found |= {name} & private
            case ast.Constant(str(text)) if re.fullmatch(r"SGLANG_\w+", text):
                found.add(text)
            case ast.Call(ast.Attribute(attr="getLogger"), [name]) if "sglang" in ast.dump(name):
                found.add("logger")
    return found


BASES = {
    name for path in SEAM.glob("*.py") for name in re.findall(r"class (\w+)\(", path.read_text())
}


def test_the_installed_sglang_is_what_the_table_expects():
    table.check_sglang()


def test_nothing_outside_the_seam_reaches_into_sglang():
    outside = {p.name: reaches(p.read_text()) for p in SOURCES if SEAM not in p.parents}
    assert {name: found for name, found in outside.items() if found} == {}


def test_the_seam_has_a_row_for_each_thing_that_it_reaches():
    found = set().union(*(reaches(path.read_text()) for path in SEAM.rglob("*.py")))
    assert found - {"setattr", "routes"} - {row[1] for row in table.rows()} == set()


def test_each_row_names_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "test").rglob("test_*.py"))
    assert [row[4] for row in table.rows() if f"def {row[4]}(" not in tests] == []


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("http_server.ready = None", "ready"),
        ("alias = http_server.app; alias.state['x'] = 1", "state"),
        ("setattr(http_server, 'ready', None)", "ready"),
        ("http_server._global_state", "_global_state"),
        ("manager._server_stop_hook()", "_server_stop_hook"),
        ("class Ours(CheckedManager):\n def _send_one_request(self): pass", "_send_one_request"),
        ("os.environ['SGLANG_X'] = '1'", "SGLANG_X"),
        ("logging.getLogger('sglang.srt').setLevel(40)", "logger"),
    ],
)
def test_the_search_finds(line, name):
    assert reaches(f"from sglang.srt.entrypoints import http_server\n{line}") == {name}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (["no_module", "x", ""], "no sglang.srt.no_module.x"),
        (["environ:Envs", "SGLANG_GONE", ""], "no sglang.srt.environ:Envs.SGLANG_GONE"),
        (["utils.watchdog:Watchdog", "feed", "(food)"], r"feed is now '\(\)', but we expect '\(f"),
    ],
)
def test_a_missing_or_changed_target_is_named(monkeypatch, row, message):
    monkeypatch.setattr(table, "rows", lambda: [[*row, "", ""]])
    with pytest.raises(StartupError, match=message):
        table.check_sglang()


def test_another_version_stops_the_server_and_the_engine(monkeypatch):
    import mk_runtime
    from mk_runtime import launch_server

    monkeypatch.setattr(importlib.metadata, "version", lambda name: "1.0.1")
    monkeypatch.setattr(launch_server.preflight, "check_address", lambda *_: None)
    with pytest.raises(StartupError, match=r"SGLang 1\.0\.1 is installed"):
        mk_runtime.Engine(model_path="any")
    with pytest.raises(SystemExit, match=r"SGLang 1\.0\.1 is installed"):
        launch_server.main(["--model-path", "any"])


def test_the_frontends_packages_import_each_other_without_a_cycle():

    imports = {}
    for path in FRONTEND.glob("*/**/*.py"):
        package = path.relative_to(FRONTEND).parts[0]
        others = set(re.findall(r"^\s*from mk_frontend\.(\w+)", path.read_text(), re.M))
        imports.setdefault(package, set()).update(others - {package})
    assert "http" in graphlib.TopologicalSorter(imports).static_order()
