"""Every link, anchor, source path and Python module that the docs name exists."""

import re
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
PAGES = [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")]
FOLDERS = ["benchmark", "csrc", "docs", "examples", "mk_runtime", "python_frontend", "test"]
PATHS = [
    f"/{path.relative_to(REPOSITORY)}{'/' * path.is_dir()}"
    for folder in FOLDERS
    for path in [REPOSITORY / folder, *(REPOSITORY / folder).rglob("*")]
    if "__pycache__" not in path.parts and (path.is_file() or any(path.glob("**/*.*[!c]")))
]
SOURCE_PATH = re.compile(r"`(\w[\w./]*(?:/|\.(?:py|cu|cuh|cpp|h)))(?:::\w+)?`")

pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pages
def test_links(page):
    def works(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not works(link)] == []


@pages
def test_source_paths(page):
    """A path may leave out its first folders."""
    named = SOURCE_PATH.findall(prose(page))
    named += re.findall(rf" ((?:{'|'.join(FOLDERS)})/[\w/]+\.py)\b", page.read_text())
    modules = re.findall(r"-m ((?:mk_runtime|benchmark)\.[\w.]+)", page.read_text())
    named += [f"{module.replace('.', '/')}.py" for module in modules]
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in PATHS)] == []
