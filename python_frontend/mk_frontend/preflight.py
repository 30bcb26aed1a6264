"""Checks that take a moment, made before the imports that take a minute."""

import json
import socket
from pathlib import Path

from mk_frontend.errors import StartupError

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def check_address(host: str, port: int) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except (OSError, TypeError) as error:  # TypeError: a host name that cannot be encoded
        reason = str(getattr(error, "strerror", None) or error).split(" (while")[0]
        raise StartupError(f"Cannot listen on --host {host} --port {port}: {reason}.") from None


def check_model_files(folder: Path) -> None:
    _check_json(folder, "config.json", "generation_config.json")


def check_tokenizer_files(folder: Path) -> None:
    if not any((folder / name).is_file() for name in VOCABULARY_FILES):
        raise StartupError(
            f"{folder} has no tokenizer.json, so give a folder that has one with "
            "--tokenizer-path, or serve token ids with --skip-tokenizer-init."
        )
    _check_json(folder, "tokenizer.json", "tokenizer_config.json")


def _check_json(folder: Path, *names: str) -> None:
    """As strict as transformers, which reads these files for SGLang and takes no BOM."""
    for path in (folder / name for name in names):
        try:
            if path.exists():
                json.loads(path.read_text(encoding="utf-8"))
        except (OSError, ValueError, RecursionError) as error:
            raise StartupError(f"transformers cannot read {path}: {error}.") from None
