"""Compiles CUDA sources on first use, and keeps the result under a hash of what went into it."""

import hashlib
import json
import logging
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from mk_runtime.cuda.toolkit import find_nvcc
from mk_runtime.errors import StartupError

log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).resolve().parent
SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"

_INCLUDE = re.compile(rb'#\s*include\s*["<](.+?)[">]')
_ERROR_LINE = re.compile(r"\b(error|fatal) *:|cannot find|not found|No such file")
_FLAGS = (
    "-std=c++20",
    "-O3",
    "-gencode=arch=compute_90a,code=sm_90a",
    "-shared",
    "-cudart=static",
    "-Xcompiler=-fPIC",
    "-Xlinker=--exclude-libs=ALL",  # Keeps our CUDA runtime apart from PyTorch's.
    "-Xptxas=-v",
)


@dataclass(frozen=True)
class Library:
    path: Path
    report: str
    """What the compiler printed, with each kernel's registers and spills."""


def build_library(source: Path, generated: Mapping[str, str], flags: Sequence[str] = ()) -> Library:
    """Compile `source` for Hopper. It may include files of SOURCES and `generated` by name."""
    nvcc = str(find_nvcc())
    command = [nvcc, *_FLAGS, *flags]
    cache = cache_folder()
    try:
        version = _run([nvcc, "--version"], failure=f"{nvcc} does not run")
        inputs = [version, command[1:], source.name, sorted(generated.items())]
        key = _digest(json.dumps([inputs, _source_digests(source, generated.values())]).encode())
        entry = cache / f"{source.stem}-{key}.json"
        return _read_entry(entry) or _compile(command, source, generated, entry)
    except OSError as error:
        raise StartupError(
            f"Cannot build {source.name} in {cache}, which MK_CACHE_DIR can move: {error}."
        ) from error


def check_compilers() -> None:
    """Takes a few seconds the first time, and then only looks into the cache."""
    find_nvcc()
    if not shutil.which(os.environ.get("CXX", "c++").split()[0]):
        raise StartupError("nvcc needs a C++20 compiler: install g++ 11 or later.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise StartupError("Triton needs Python's headers: install python3-dev or its like.")
    build_library(SOURCES / "probe.cu", {})


def compiler_error(failure: str, output: str) -> StartupError:
    """Logs all that the compiler printed, and quotes its first error."""
    log.error("%s. The compiler printed:\n%s", failure, output.rstrip())
    lines = output.strip().split("\n")
    cause = next(filter(_ERROR_LINE.search, lines), lines[0])
    return StartupError(f"{failure}: {cause.strip().rstrip('.')}.")


def cache_folder() -> Path:
    if chosen := os.environ.get("MK_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mk_runtime"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def _source_digests(source: Path, generated: Iterable[str]) -> list[str]:
    """Of `source` and all that it may include, whatever the #if around an #include."""
    digests: dict[Path, str] = {}

    def visit(file: Path) -> None:
        if file not in digests:
            text = file.read_bytes()
            digests[file] = f"{file.name} {_digest(text)}"
            visit_includes(text, [file.parent, SOURCES])

    def visit_includes(text: bytes, folders: list[Path]) -> None:
        for name, folder in product(_INCLUDE.findall(text), folders):
            if (file := folder / name.decode()).is_file():
                visit(file.resolve())

    visit(source)
    visit_includes("\n".join(generated).encode(), [SOURCES])
    return list(digests.values())


def _run(command: Sequence[str], failure: str) -> str:
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if done.returncode:
        raise compiler_error(failure, done.stdout or f"exit status {done.returncode}")
    return done.stdout


def _read_entry(entry: Path) -> Library | None:
    """None when the entry or its library is missing or damaged."""
    try:
        fields = json.loads(entry.read_bytes())
        path = _library_path(entry, fields["digest"])
        intact = _digest(path.read_bytes()) == fields["digest"]
        return Library(path, fields["report"]) if intact else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _library_path(entry: Path, digest: str) -> Path:
    # Named after its own bytes, so that two processes that compile at once need no lock.
    return entry.with_name(f"{entry.stem}-{digest}.so")


def _compile(
    command: Sequence[str], source: Path, generated: Mapping[str, str], entry: Path
) -> Library:
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=entry.parent, prefix="building-") as folder:
        scratch = Path(folder)
        for name, text in generated.items():
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).write_text(text, encoding="utf-8")
        built = scratch / "library.so"
        # PyPI's nvcc 13.0 looks for its libraries in lib64, but they are installed in lib.
        paths = [f"-I{scratch}", f"-I{SOURCES}", f"-L{Path(command[0]).parents[1] / 'lib'}"]
        report = _run(
            [*command, *paths, str(source), "-o", str(built)],
            failure=f"{command[0]} could not compile {source.name}",
        )
        digest = _digest(built.read_bytes())
        path = built.replace(_library_path(entry, digest))
        (scratch / entry.name).write_text(json.dumps({"digest": digest, "report": report}))
        (scratch / entry.name).replace(entry)
    return Library(path, report)
