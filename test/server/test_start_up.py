"""A server that cannot start exits non-zero, with one sentence that names the cause."""

import codecs
import json
import shutil
import socket
import subprocess
import sys

import pytest

from support.checkpoints import small_checkpoint
from support.servers import free_port, run, run_forked


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(small_checkpoint(), tmp_path / "model")


def refusal(folder, *flags):
    """The whole output is the sentence, so nothing slow was started."""
    finished = run("mk_runtime.launch_server", "--model", folder, "--port", free_port(), *flags)
    assert finished.returncode == 1
    (sentence,) = (finished.stdout + finished.stderr).splitlines()
    return sentence


def test_an_unsupported_architecture(folder):
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "mamba", "architectures": ["MambaForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    assert "mamba" in refusal(folder)


def test_a_missing_or_damaged_shard(folder):
    shard = sorted(folder.glob("*.safetensors"))[-1]
    shard.write_bytes(shard.read_bytes()[:-100])
    assert shard.name in refusal(folder)
    shard.unlink()
    assert shard.name in refusal(folder)


def test_a_missing_or_damaged_tokenizer(folder):
    assert "--skip-tokenizer-init" in refusal(folder)
    (folder / "tokenizer.json").write_text('{"model": ')
    assert str(folder / "tokenizer.json") in refusal(folder)


def test_a_config_that_transformers_cannot_read(folder):
    config = folder / "config.json"
    config.write_bytes(codecs.BOM_UTF8 + config.read_bytes())
    assert "config.json: Unexpected UTF-8 BOM" in refusal(folder)


def test_a_folder_that_does_not_exist(tmp_path):
    assert f"--model-path {tmp_path / 'typo'}" in refusal(tmp_path / "typo")


def test_a_flag_that_would_change_the_meaning(folder):
    assert "--tp-size 2" in refusal(folder, "--tp", 2)
    assert "not stored that way" in refusal(folder, "--quantization", "compressed-tensors")


def test_a_port_in_use(folder):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert f"--port {port}: Address already in use" in refusal(folder, "--port", port)


def test_too_little_memory_is_reported_from_the_scheduler_process(folder):
    flags = ["--model", folder, "--port", free_port(), "--skip-tokenizer-init", "--device", "cpu"]
    flags += ["--load-format", "dummy", "--mem-fraction-static", 1e-9]
    finished = run_forked("mk_runtime.launch_server", *flags)
    assert finished.returncode == 1
    assert finished.stderr.splitlines()[-1].startswith("Error: Too little memory")
    assert "--mem-fraction-static" in finished.stderr.splitlines()[-1]
    assert "Traceback" not in finished.stderr


def test_a_failure_in_the_frontend_ends_the_server_too(folder):
    flags = ["--model", folder, "--port", free_port(), "--skip-tokenizer-init", "--device", "cpu"]
    finished = run_forked(
        "mk_runtime.launch_server", *flags, "--chat-template", folder / "typo.jinja"
    )
    assert finished.returncode == 1
    assert "typo.jinja" in finished.stderr.splitlines()[-1]
    assert "Traceback" not in finished.stderr


def test_the_launcher_imports_nothing_slow_before_its_checks():
    code = "import sys, mk_runtime.launch_server; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"sglang", "torch", "transformers"} & set(loaded)
