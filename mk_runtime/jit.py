"""Compiles CUDA sources on first use, and keeps the result under a hash of what went into it."""

import hashlib
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mk_runtime.errors import StartupError

_PACKAGE = Path(__file__).resolve().parent
SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"

_SOURCE_SUFFIXES = {".cu", ".cuh", ".h"}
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
    nvcc = find_nvcc()
    command = [nvcc, *_FLAGS, *flags]
    cache = cache_folder()
    try:
        version = _run([nvcc, "--version"], failure=f"{nvcc} does not run")
        inputs = [version, command[1:], source.name, sorted(generated.items())]
        key = _digest(json.dumps([inputs, _source_digests(source)]).encode())
        entry = cache / f"{source.stem}-{key}.json"
        return _read_entry(entry) or _compile(command, source, generated, entry)
    except OSError as error:
        raise StartupError(
            f"Cannot build {source.name} in {cache}, which MK_CACHE_DIR can move: {error}."
        ) from error


def find_nvcc() -> str:
    toolkits = filter(None, [os.environ.get("CUDA_HOME"), "/usr/local/cuda"])
    for candidate in ["nvcc", *(f"{toolkit}/bin/nvcc" for toolkit in toolkits)]:
        if found := shutil.which(candidate):
            return found
    raise StartupError(
        "The megakernel needs nvcc, which is not on PATH, in CUDA_HOME or in /usr/local/cuda: "
        "install the CUDA toolkit, or pass --decode-backend eager."
    )


def cache_folder() -> Path:
    if chosen := os.environ.get("MK_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mk_runtime"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def _source_digests(source: Path) -> list[str]:
    nearby = sorted(source.parent.iterdir()) + sorted(SOURCES.rglob("*"))
    files = [source, *(file for file in nearby if file.suffix in _SOURCE_SUFFIXES)]
    return [f"{file.name} {_digest(file.read_bytes())}" for file in files]


def _run(command: Sequence[str], failure: str) -> str:
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if done.returncode == 0:
        return done.stdout
    lines = done.stdout.strip().splitlines() or [f"exit status {done.returncode}"]
    cause = next((line for line in lines if "error" in line or "fatal" in line), lines[0])
    error = StartupError(f"{failure}: {cause.strip().rstrip('.')}.")
    error.add_note(done.stdout)  # Tracebacks show it; the one-sentence report does not.
    raise error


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
        report = _run(
            [*command, f"-I{scratch}", f"-I{SOURCES}", str(source), "-o", str(built)],
            failure=f"nvcc could not compile {source.name}",
        )
        digest = _digest(built.read_bytes())
        path = built.replace(_library_path(entry, digest))
        (scratch / entry.name).write_text(json.dumps({"digest": digest, "report": report}))
        (scratch / entry.name).replace(entry)
    return Library(path, report)
