"""Real chat templates and tokenizers, which are other people's work and not in this repository."""

import os
from pathlib import Path

import pytest

NORTH_TEMPLATE = "north-mini-code/chat_template.jinja"


def real_path(name):
    """A file or folder within the folder that MK_TEST_MODELS names. Skips the test without it."""
    folder = os.environ.get("MK_TEST_MODELS")
    if not folder or not (path := Path(folder, name)).exists():
        pytest.skip(f"MK_TEST_MODELS does not name a folder that holds {name}")
    return path


def real_text(name):
    return real_path(name).read_text(encoding="utf-8")
