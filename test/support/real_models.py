"""Real weights, chat templates and tokenizers, which are other people's work and not kept here."""

import os
from pathlib import Path

import pytest

from mk_runtime.models.hub import model_folder

NORTH_TEMPLATE = "north-mini-code/chat_template.jinja"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Tests depend on what these weights write, and a branch may move.
SMOL_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"


def download_smol(weights=True):
    return model_folder(SMOL, weights=weights, revision=SMOL_REVISION)


def real_path(name):
    """A file or folder within the folder that MK_TEST_MODELS names. Skips the test without it."""
    folder = os.environ.get("MK_TEST_MODELS")
    if not folder or not (path := Path(folder, name)).exists():
        pytest.skip(f"MK_TEST_MODELS does not name a folder that holds {name}")
    return path


def real_text(name):
    return real_path(name).read_text(encoding="utf-8")
