"""The Python names of docs/public-interface.md. test/server/test_public.py has the rest."""

import pkgutil
import re
from pathlib import Path

import pytest

from support import released_program
from support.checkpoints import reference_greedy, small_checkpoint

PAGE = (Path(__file__).parents[2] / "docs/public-interface.md").read_text()
PROMPT = list(range(3, 133))  # Longer than two pages, and than the sliding window.


def test_the_listed_names_exist():
    rows = re.findall(r"^\| `(mk_runtime\.[\w.]+)` \| (.*) \|$", PAGE, re.MULTILINE)
    assert len(rows) >= 8
    for module, cell in rows:
        for name in re.findall(r"`([\w.]+)`", cell):
            pkgutil.resolve_name(f"{module}:{name}")


@pytest.mark.parametrize("family", ["cohere2_moe", "llama"])
def test_a_program_written_for_the_first_release_runs_unchanged(family):
    folder = small_checkpoint(family)
    (expected,) = reference_greedy(folder, [PROMPT], 4)
    assert released_program.generate(folder, PROMPT, 4) == expected
    assert len(released_program.generate(folder, PROMPT, 2, dummy=True)) == 2


def test_the_listed_variables_are_read(monkeypatch, tmp_path):
    from mk_runtime.jit import cache_folder

    monkeypatch.delenv("MK_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "mk_runtime"
    monkeypatch.setenv("MK_CACHE_DIR", str(tmp_path / "own"))
    assert cache_folder() == tmp_path / "own"
