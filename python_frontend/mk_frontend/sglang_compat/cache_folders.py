"""Importing SGLang moves the compilers' caches into its own folder, and then writes to them."""

import os
import tempfile
from pathlib import Path

from mk_frontend.errors import StartupError

_FOLDERS = {
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "FLASHINFER_WORKSPACE_BASE": "",
}


def check_cache_folders() -> None:
    base = os.path.expanduser(os.environ.get("SGLANG_CACHE_DIR", "~/.cache/sglang"))
    for variable, name in _FOLDERS.items():
        folder = Path(os.environ.get(variable) or Path(base, name))
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            setting = variable if os.environ.get(variable) else "SGLANG_CACHE_DIR"
            raise StartupError(
                f"Cannot write compiled kernels to {folder} ({error.strerror}): "
                f"set {setting} to a folder that you can write to."
            ) from None
