"""Holds the imports to pyproject.toml, and that to constraints.txt and the Dockerfile."""

import ast
import importlib.metadata
import shlex
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from mk_runtime.cuda.toolkit import REQUIREMENT

REPOSITORY = Path(__file__).parents[2]
PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
OURS = {
    "benchmark",
    "mk_frontend",
    "mk_runtime",
    *(p.name for p in (REPOSITORY / "test").iterdir()),
}
BASELINE = {"vllm"}  # It needs an environment of its own.


def requirements(lines):
    parsed = (Requirement(line) for line in lines if not line.startswith("#"))
    return {canonicalize_name(each.name): each.specifier for each in parsed}


def imported(folders):
    for file in (file for folder in folders for file in (REPOSITORY / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module.partition(".")[0]


@pytest.fixture(scope="module")
def providers():
    return importlib.metadata.packages_distributions()


@pytest.mark.parametrize(
    ("folders", "extra"),
    [(["mk_runtime", "python_frontend"], "router"), (["benchmark", "examples", "test"], "dev")],
)
def test_every_import_is_declared(providers, folders, extra):
    declared = requirements([*PROJECT["dependencies"], *EXTRAS[extra]])
    modules = set(imported(folders)) - sys.stdlib_module_names - OURS - BASELINE
    assert len(modules) > 10
    assert [
        module
        for module in modules
        if not any(canonicalize_name(name) in declared for name in providers.get(module, [module]))
    ] == []


def test_every_dependency_is_pinned_to_a_version_that_it_allows():
    pins = requirements((REPOSITORY / "constraints.txt").read_text().splitlines())
    for name, allowed in requirements([*PROJECT["dependencies"], *EXTRAS["dev"]]).items():
        (pin,) = pins[name]
        assert pin.operator == "==" and pin.version in allowed, name


def test_nvcc_is_of_the_release_that_torch_was_built_for():
    import torch

    assert REQUIREMENT in PROJECT["dependencies"]
    if torch.version.cuda is None:
        pytest.skip("needs a CUDA build of torch")
    assert torch.version.cuda in Requirement(REQUIREMENT).specifier


def test_the_dockerfile_installs_as_the_manual_says():
    steps = (REPOSITORY / "Dockerfile").read_text().splitlines()
    (install,) = (shlex.split(step)[1:] for step in steps if step.startswith("RUN "))
    assert f"\n{shlex.join(install)}\n" in (REPOSITORY / "docs/install.md").read_text()
