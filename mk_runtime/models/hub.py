"""Turns `--model-path` into a folder, downloading from the Hugging Face hub if it is a name."""

import errno
import shutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from mk_runtime.errors import StartupError
from mk_runtime.models.config import QUANTIZATION_FILES, read_spec
from mk_runtime.models.loader.shards import INDEX, shard_names

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    INDEX,
    *QUANTIZATION_FILES,
]
_DISK_ERRORS = (errno.EACCES, errno.EDQUOT, errno.ENOSPC, errno.ENOTDIR, errno.EROFS)


def model_folder(
    name: str,
    *,
    weights: bool,
    revision: str | None = None,
    download_dir: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    flag: str = "--model-path",
    check: Callable[[Path], object] | None = None,
) -> Path:
    """Without `weights`, only the config and the tokenizer are downloaded.

    `check` refuses an unsupported model before its gigabytes. By default, it reads its spec.
    """
    local = Path(name).expanduser()
    try:
        if name and local.is_dir():
            return local.absolute()
        if local.is_file():
            raise StartupError(f"{flag} {name} is a file: give the folder that holds it.")
    except OSError as error:
        raise StartupError(f"Cannot read {flag} {name}: {error.strerror}.") from error
    cache = Path(download_dir).expanduser() if download_dir else None
    folder = Path(_download(flag, name, revision, cache, _SMALL_FILES))
    (check or partial(read_spec, overrides=overrides))(folder)
    shards = shard_names(folder) if weights else []
    if missing := [shard for shard in shards if not (folder / shard).exists()]:
        # The snapshot's folder is named after its commit, which keeps all downloads on one.
        files = _download(flag, name, folder.name, cache, missing, dry_run=True)
        needed = sum(file.file_size for file in files if file.will_download)
        _check_room(flag, name, folder, needed)
        _download(flag, name, folder.name, cache, missing)
    return folder


def _check_room(flag: str, name: str, folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise StartupError(
            f"{flag} {name} needs {needed / 1e9:.1f} GB of disk, and {folder.parents[2]} has "
            f"{free / 1e9:.1f} GB free: make room, or name another disk with --download-dir."
        )


def _download(
    flag: str,
    name: str,
    revision: str | None,
    cache: Path | None,
    files: list[str],
    dry_run: bool = False,
) -> Any:
    """Returns the folder, or after a dry run, the files and their sizes."""
    from huggingface_hub import constants, errors, snapshot_download  # A folder skips this import.

    try:
        return snapshot_download(
            name,
            revision=revision,
            cache_dir=cache,
            allow_patterns=files,
            # Given a commit, the hub's client may try to list its files even in offline mode.
            local_files_only=constants.HF_HUB_OFFLINE,
            dry_run=dry_run,
        )
    except errors.HFValidationError as error:
        raise StartupError(f"{flag} {name} is neither a folder nor a hub name.") from error
    except errors.GatedRepoError as error:
        raise StartupError(
            f"{flag} {name} is gated: accept its terms on the hub and set HF_TOKEN."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise StartupError(
            f"{flag} {name} is not a folder, and the hub has no such model that you can read."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"--revision {revision} of {name} does not exist.") from error
    except Exception as error:  # The hub's transports share no base class.
        if constants.HF_HUB_OFFLINE:
            advice = "unset HF_HUB_OFFLINE"
        elif getattr(error, "errno", None) in _DISK_ERRORS:
            advice = "name a writable folder that has room with --download-dir"
        else:
            advice = f"check that {constants.ENDPOINT} can be reached, or set HTTPS_PROXY"
        cause = str(error.__cause__ or error).strip().partition("\n")[0].partition(". ")[0]
        raise StartupError(
            f"{flag} {name} is not a folder, and downloading it failed "
            f"({cause.rstrip('.') or type(error).__name__}): {advice}."
        ) from error
