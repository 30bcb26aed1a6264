import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from mk_runtime import jit
from mk_runtime.errors import StartupError

SOURCE = """
#include "answer.h"
#include "near.h"
#include "service/forward.h"
__global__ void store(int* place) { *place = ANSWER; }
extern "C" int answer() { return ANSWER + NEAR + FLAG; }
"""


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setenv("MK_CACHE_DIR", str(tmp_path / "the cache"))
    (tmp_path / "answer.cu").write_text(SOURCE)

    def build(answer=1, near=0, flag=0):
        if near is not None:
            (tmp_path / "far.h").write_text(f"#define NEAR {near}\n")
        generated = {"answer.h": f"#define ANSWER {answer}\n"}
        return jit.build_library(tmp_path / "answer.cu", generated, [f"-DFLAG={flag}"])

    (tmp_path / "near.h").write_text('#include "far.h"\n')
    (tmp_path / "far.h").write_text("#define NEAR 0\n")
    return build


def answer(library):
    return ctypes.CDLL(library.path).answer()


@pytest.mark.nvcc
def test_any_changed_input_builds_again_and_nothing_else_does(build, tmp_path):
    first = build()
    written = first.path.stat().st_mtime_ns
    assert "spill stores" in first.report
    assert [answer(build(**{name: 10})) for name in ("answer", "near", "flag")] == [10, 11, 11]
    (tmp_path / "unused.h").touch()
    assert build() == first
    assert first.path.stat().st_mtime_ns == written


@pytest.mark.nvcc
@pytest.mark.parametrize("suffix", [".so", ".json"])
def test_a_truncated_entry_is_built_again(build, suffix):
    (damaged,) = build().path.parent.glob(f"*{suffix}")
    os.truncate(damaged, 20)
    assert answer(build()) == 1


@pytest.mark.nvcc
def test_two_builds_at_once_both_load(build):
    with ThreadPoolExecutor() as pool:
        libraries = list(pool.map(lambda _: build(near=None), range(2)))
    assert [answer(library) for library in [*libraries, build()]] == [1, 1, 1]


@pytest.mark.nvcc
def test_a_failed_compile_names_its_first_error_and_logs_the_rest(build, caplog):
    with pytest.raises(StartupError, match=r"compile answer\.cu.*nonsense") as caught:
        build(answer="nonsense")
    assert "\n" not in str(caught.value)
    assert "errors detected in the compilation" in caplog.text
    assert not list(jit.cache_folder().iterdir())


@pytest.mark.nvcc
def test_an_unusable_cache_folder_names_its_setting(build):
    jit.cache_folder().touch()
    with pytest.raises(StartupError, match="MK_CACHE_DIR"):
        build()


def test_the_kernel_and_the_sampler_are_keyed_on_only_what_they_include():
    def files(source):
        return {entry.split()[0] for entry in jit._source_digests(jit.SOURCES / source, [])}

    def names(folder):
        return {file.name for file in (jit.SOURCES / folder).rglob("*.cu*")}

    assert files("kernel/launcher.cu") == names("kernel") | {"forward.h"}
    primitives = {"lanes.cuh", "ptx.cuh"}
    assert files("sampler/device.cu") == names("sampler") | primitives | {"forward.h", "device.h"}
