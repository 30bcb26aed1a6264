"""Turns `--model-path` into a folder, downloading from the Hugging Face hub if it is a name."""

from pathlib import Path

from mk_runtime.errors import StartupError
from mk_runtime.models.config import read_spec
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
]


def model_folder(name: str, *, weights: bool, revision: str | None = None) -> Path:
    """Without `weights`, only the config and the tokenizer are downloaded."""
    local = Path(name).expanduser()
    try:
        if name and local.is_dir():
            return local.absolute()
        if local.is_file():
            raise StartupError(f"--model-path {name} is a file: give the folder that holds it.")
    except OSError as error:
        raise StartupError(f"Cannot read --model-path {name}: {error.strerror}.") from error
    folder = _download(name, revision, _SMALL_FILES)
    read_spec(folder)  # Refuse an unsupported model before fetching gigabytes of it.
    if weights:
        # The snapshot's folder is named after its commit, which keeps both downloads on one.
        _download(name, folder.name, shard_names(folder))
    return folder


def _download(name: str, revision: str | None, files: list[str]) -> Path:
    from huggingface_hub import constants, errors, snapshot_download  # A folder skips this import.

    try:
        # Given a commit, the hub's client may try to list its files even in offline mode.
        offline = constants.HF_HUB_OFFLINE
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=files, local_files_only=offline
            )
        )
    except errors.HFValidationError as error:
        raise StartupError(f"--model-path {name} is neither a folder nor a hub name.") from error
    except errors.GatedRepoError as error:
        raise StartupError(
            f"--model-path {name} is gated: accept its terms on the hub and set HF_TOKEN."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise StartupError(
            f"--model-path {name} is not a folder, and the hub has no such model that you can read."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"--revision {revision} of {name} does not exist.") from error
    except Exception as error:  # The hub's transports share no base class.
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise StartupError(
            f"--model-path {name} is not a folder, and downloading it failed: "
            f"{cause or type(error).__name__}."
        ) from error
