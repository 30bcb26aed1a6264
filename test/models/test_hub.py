"""`model_folder` through the real hub client, against a small hub on this machine."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from mk_runtime.errors import StartupError
from mk_runtime.models.hub import model_folder
from support.checkpoints import small_checkpoint

COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = urlsplit(self.path).path, self.server.files
        if "/org/model" not in path:
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/resolve/" in path:
            name = path.split("/", 5)[5]
            if self.command == "GET":
                self.server.fetched.add(name)
            etag = hashlib.sha1(files[name]).hexdigest()
            size = self.server.claimed.get(name, len(files[name]))
            headers = {"X-Repo-Commit": COMMIT, "ETag": etag, "X-Linked-Size": size}
            self.answer(200, files[name], headers)
        elif "/tree/" in path:
            tree = [
                {
                    "type": "file",
                    "path": name,
                    "size": self.server.claimed.get(name, len(data)),
                    "oid": hashlib.sha1(data).hexdigest(),
                }
                for name, data in files.items()
            ]
            self.answer(200, json.dumps(tree).encode(), {})
        else:
            siblings = [{"rfilename": name} for name in files]
            about = {"id": "org/model", "sha": COMMIT, "siblings": siblings}
            self.answer(200, json.dumps(about).encode(), {})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {path.name: path.read_bytes() for path in small_checkpoint().iterdir()}
        server.files |= dict.fromkeys(["tokenizer.json", "model.py", "other.safetensors"], b"{}")
        server.fetched, server.claimed = set(), {}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def fetch(hub, tmp_path):
    """The hub client reads its settings as it is imported, so each call takes a process."""

    def run(name, weights, download_dir=None, **settings):
        environment = {key: os.environ[key] for key in ("PATH", "PYTHONPATH") if key in os.environ}
        environment["HF_ENDPOINT"] = f"http://127.0.0.1:{hub.server_port}"
        environment["HF_HOME"] = str(tmp_path)
        script = f"""
from mk_runtime.models import hub
from mk_runtime.models.loader import shards
try:
    folder = hub.model_folder({name!r}, weights={weights}, download_dir={download_dir!r})
    print("found", {weights} and len(shards.stored_tensors(folder)))
except hub.StartupError as error:
    print(error)
"""
        command = [sys.executable, "-c", script]
        return subprocess.check_output(command, env=environment | settings, text=True).strip()

    return run


def test_only_what_is_needed_is_downloaded(hub, fetch, tmp_path):
    assert fetch("org/model", weights=False) == "found False"
    assert {"config.json", "generation_config.json", "tokenizer.json"} <= hub.fetched
    assert not any(name.endswith(".safetensors") for name in hub.fetched)
    assert fetch("org/model", weights=True) == "found 130"
    assert hub.files.keys() - hub.fetched == {"model.py", "other.safetensors"}
    assert fetch("org/model", weights=True, HF_HUB_OFFLINE="1") == "found 130"
    for listing in tmp_path.glob("hub/*/trees/*"):  # Older clients left none.
        listing.unlink()
    assert fetch("org/model", weights=True, HF_HUB_OFFLINE="1") == "found 130"


@pytest.mark.parametrize(
    ("name", "problem"),
    [("config.json", 'model_type is "gpt2"'), ("hf_quant_config.json", "quant")],
)
def test_an_unsupported_model_is_refused_before_its_weights(hub, fetch, name, problem):
    hub.files[name] = b'{"model_type": "gpt2"}'
    assert problem in fetch("org/model", weights=True)
    assert not any(name.endswith(".safetensors") for name in hub.fetched)


def test_a_model_too_large_for_the_download_folder_is_refused_before_its_weights(
    hub, fetch, tmp_path
):
    hub.claimed[min(name for name in hub.files if name.endswith(".safetensors"))] = 10**15
    message = fetch("org/model", weights=True, download_dir=str(tmp_path / "disk"))
    assert f"needs 1000000.0 GB of disk, and {tmp_path / 'disk'} has" in message
    assert not any(name.endswith(".safetensors") for name in hub.fetched)
    assert not list(tmp_path.glob("hub/models*"))


def test_a_hub_that_does_not_answer_is_named(hub, fetch):
    hub.shutdown()
    hub.server_close()
    assert f":{hub.server_port} can be reached" in fetch("org/model", weights=True)


@pytest.mark.parametrize(
    ("name", "settings", "problem"),
    [
        ("org/mistyped", {}, "no such model"),
        ("/no/such/folder", {}, "neither a folder nor a hub name"),
        ("org/model", {"HF_HUB_OFFLINE": "1"}, "unset HF_HUB_OFFLINE"),
        ("org/model", {"download_dir": "/dev/null/models"}, "with --download-dir"),
    ],
)
def test_a_model_that_cannot_be_had_is_one_sentence(fetch, name, settings, problem):
    message = fetch(name, weights=True, **settings)
    assert message.startswith(f"--model-path {name} ") and problem in message
    assert "\n" not in message and ". " not in message


def test_a_folder_is_used_as_it_is(tmp_path):
    assert model_folder(str(tmp_path), weights=True) == tmp_path
    (tmp_path / "model.gguf").touch()
    with pytest.raises(StartupError, match="is a file"):
        model_folder(str(tmp_path / "model.gguf"), weights=True)
