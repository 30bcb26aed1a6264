"""`mk_runtime.Engine` and `mk_runtime.Runtime`, against transformers."""

import json
import subprocess
import sys

import psutil
import pytest
from transformers import AutoTokenizer

import mk_runtime
from mk_runtime.errors import StartupError
from support.checkpoints import reference_greedy
from support.servers import alive, run_forked, wait_until

PROMPTS = ["The capital of France is", "def fibonacci(n):"]


@pytest.fixture(scope="module")
def expected(smol_folder):
    tokenizer = AutoTokenizer.from_pretrained(smol_folder)
    return tokenizer.batch_decode(reference_greedy(smol_folder, tokenizer(PROMPTS).input_ids, 8))


def test_engine(smol_folder, expected):
    finished = run_forked("support.engine_program", smol_folder, *PROMPTS)
    assert finished.returncode == 0, finished.stderr
    assert "Traceback" not in finished.stderr
    got = json.loads(finished.stdout.splitlines()[-1])
    whole, chunks = got["async"]
    assert (got["one"], got["batch"], whole) == (expected[0], expected, expected[1])
    for stream, text in zip([got["stream"], chunks], expected, strict=True):
        assert stream[-1] == text
        assert len(stream) > 1
        assert all(map(text.startswith, stream))
    assert "input_ids" in got["bad id"]
    assert "release_memory_occupation" in got["unsupported"]
    assert (got["flushed"], got["capacity"]) == (True, 2048)
    assert (got["left"], got["bystander lives"]) == (0, True)


def test_runtime(smol_folder, expected):
    import sglang as sgl

    @sgl.function
    def complete(s, prompt):
        s += prompt + sgl.gen("rest", max_tokens=8, temperature=0)

    runtime = mk_runtime.Runtime(model_path=smol_folder, device="cpu", max_total_tokens=2048)
    server = psutil.Process(runtime.pid)
    processes = [server, *server.children()]
    try:
        states = complete.run_batch([{"prompt": prompt} for prompt in PROMPTS], backend=runtime)
        assert [state["rest"] for state in states] == expected
        answer = runtime.generate(PROMPTS[0], {"max_new_tokens": 8, "temperature": 0})
        assert json.loads(answer)["text"] == expected[0]
        assert runtime.get_tokenizer().eos_token == "<|im_end|>"
    finally:
        runtime.shutdown()
    wait_until(lambda: not alive(processes))


@pytest.mark.parametrize("name", ["Engine", "Runtime"])
def test_a_failed_start_names_its_cause(name, tmp_path):
    start = getattr(mk_runtime, name)
    with pytest.raises(StartupError, match="--tp-size 2"):
        start(model_path=tmp_path, tp_size=2)
    with pytest.raises(StartupError, match="typo"):
        start(model_path=tmp_path / "typo")


def test_importing_the_package_imports_nothing_slow():
    code = "import sys, mk_runtime; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"sglang", "torch", "transformers", "mk_frontend"} & set(loaded)
