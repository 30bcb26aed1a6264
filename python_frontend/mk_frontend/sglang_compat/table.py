"""Holds the installed SGLang to table.md. It reads SGLang's source, and so needs no slow import."""

import ast
import functools
import importlib.metadata
from pathlib import Path

from mk_frontend.errors import StartupError

VERSION = "0.5.23"


def rows() -> list[list[str]]:
    """Owner, member, signature, reason and test. An empty owner repeats the one above."""
    found: list[list[str]] = []
    for line in Path(__file__).with_name("table.md").read_text(encoding="utf-8").splitlines()[2:]:
        owner, *cells = (cell.strip(" `") for cell in line.split("|")[1:-1])
        found.append([owner or found[-1][0], *cells])
    return found


def check_sglang() -> None:
    if (version := importlib.metadata.version("sglang")) != VERSION:
        raise StartupError(f"SGLang {version} is installed, but this server needs {VERSION}.")
    for owner, member, expected, _, _ in rows():
        target = f"sglang.srt.{owner}.{member}"
        if (signature := members(owner).get(member)) is None:
            raise StartupError(f"The installed SGLang has no {target}, which this server needs.")
        if signature != expected:
            raise StartupError(f"{target} is now {signature!r}, but we expect {expected!r}.")


@functools.cache
def members(owner: str) -> dict[str, str]:
    """The names that a `module` or a `module:Class` defines, with the signatures of functions."""
    module, _, class_name = owner.partition(":")
    source = f"sglang/srt/{module.replace('.', '/')}.py"
    path = Path(str(importlib.metadata.distribution("sglang").locate_file(source)))
    body = ast.parse(path.read_bytes()).body if path.is_file() else []
    scope = [node for node in body if class_name in ("", getattr(node, "name", None))]
    found: dict[str, str] = {}
    for node in ast.walk(ast.Module(scope, [])):  # Outer names come first, and win.
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                names = [each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)]
                kind = "async " if isinstance(node, ast.AsyncFunctionDef) else ""
                found.setdefault(name, f"{kind}({', '.join(n for n in names if n != 'self')})")
            case ast.Name(name, ast.Store()) | ast.Attribute(_, name, ast.Store()):
                found.setdefault(name, "")
            case ast.ClassDef(name) | ast.alias(name):
                found.setdefault(name, "")
    return found
