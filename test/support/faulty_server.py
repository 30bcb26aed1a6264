"""The real server on a tiny model, with faults on demand, and started in a moment.

Its processes are forks of one that has made the slow imports. A fault is ordered by its name in the
file `fault` of the model's folder, and happens at the next token.
"""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support.checkpoints import small_checkpoint
from support.forks import forked
from support.servers import TIMEOUT, Server, free_port, wait_until

KERNEL_FAULT = "SM 7 timed out in task 41, waiting for counter 3."
USUAL_FLAGS = ["--served-model-name", "any", "--max-total-tokens", 65_536]
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"

_leaked = {}


def write_model(folder):
    shutil.copytree(small_checkpoint(), folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config["max_position_embeddings"] = 65_536
    (folder / "config.json").write_text(json.dumps(config))
    # The end-of-sequence token gets the logit 0, so that a small top-k never ends an answer.
    for shard in folder.glob("*.safetensors"):
        tensors = load_file(shard)
        for name in {"model.embed_tokens.weight", "lm_head.weight"} & set(tensors):
            tensors[name][3] = 0
        save_file(tensors, shard, {"format": "pt"})
    specials = ["<pad>", "<unk>", "<s>", "</s>"]
    pieces = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += [f"w{index}" for index in range(config["vocab_size"] - len(pieces))]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


class FaultyServer(Server):
    def __init__(self, folder, port, process, log):
        super().__init__(f"http://127.0.0.1:{port}", process, log, {})
        self.folder = folder

    def wait_until_ready(self):
        def has_logged():
            return "Ready at" in self.log.read_text() or not self.process.is_alive()

        wait_until(has_logged, TIMEOUT)
        assert self.process.is_alive()
        self.family = psutil.Process(self.process.pid).children(recursive=True)
        self.files = list(Path("/dev/shm").glob(f"*{self._instance()}*"))

    def child(self, title):
        (found,) = [each for each in self.family if title in each.cmdline()[0]]
        return found

    def connect(self):
        return socket.create_connection(("127.0.0.1", int(self.url.rpartition(":")[2])), 60)

    def order(self, fault):
        (self.folder / "next").write_text(fault)
        (self.folder / "next").rename(self.folder / "fault")

    def exit_status(self):
        self.process.join(TIMEOUT)
        return self.process.exitcode

    def _instance(self):
        files = [Path(file.path) for file in psutil.Process(self.process.pid).open_files()]
        (name,) = {file.parent.name for file in files if file.name == "lock"}
        return name


@contextlib.contextmanager
def faulty_server(folder, *flags, ready=True):
    port, log = free_port(), folder / "log"
    flags = ["--model-path", folder, "--port", port, "--device", "cpu", *USUAL_FLAGS, *flags]
    with forked(log, _serve, folder, list(map(str, flags))) as process:
        server = FaultyServer(folder, port, process, log)
        if ready:
            server.wait_until_ready()
        yield server


def outlive_an_engine(folder):
    import mk_runtime

    with mk_runtime.Engine(model_path=folder, device="cpu", max_total_tokens=65_536) as engine:
        threading.Timer(1, os.kill, [engine.get_all_child_pids()[0], signal.SIGKILL]).start()
        endless = {"max_new_tokens": 60_000, "ignore_eos": True}
        for call in [lambda: engine.generate("Hello", endless)] * 2 + [engine.get_server_info]:
            try:
                call()
            except Exception as error:
                print("Raised", error, flush=True)


def share_an_engine(folder):
    """Prints the ids that each way of calling gave."""
    import mk_runtime

    def ask(call, prompt="Hello", tokens=8, **options):
        sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
        return call(prompt, sampling, **options)

    async def in_a_loop():
        stream = await ask(engine.async_generate, stream=True)
        chunks = [chunk async for chunk in stream]
        return [await ask(engine.async_generate), ask(engine.generate), chunks[-1]]

    def open_requests():
        return engine.get_server_info()["open_requests"]

    with ThreadPoolExecutor() as maker:
        flags = {"model_path": folder, "device": "cpu", "max_total_tokens": 65_536}
        engine = maker.submit(mk_runtime.Engine, **flags).result()
    with ThreadPoolExecutor(4) as pool:
        answers = [ask(engine.generate), *asyncio.run(in_a_loop()), *asyncio.run(in_a_loop())]
        answers += pool.map(ask, [engine.generate] * 8)
        chunks = list(ask(engine.generate, stream=True))
        assert all(len(c["output_ids"]) == c["meta_info"]["completion_tokens"] for c in chunks)
        next(ask(engine.generate, tokens=60_000, stream=True))
        wait_until(lambda: open_requests() == 0)
        waiting = pool.submit(ask, engine.generate, tokens=60_000)
        wait_until(lambda: open_requests() == 1)
        engine.shutdown()
        print(json.dumps([[each["output_ids"] for each in answers], str(waiting.exception())]))


def _serve(folder, flags):
    from sglang.srt.entrypoints import http_server
    from sglang.srt.managers.detokenizer_manager import DetokenizerManager

    from mk_frontend.http import refusals
    from mk_frontend.ipc.link import ZmqLink
    from mk_frontend.sglang_compat.manager import CheckedManager
    from mk_runtime import launch_server
    from mk_runtime.cache.block_tables import PagedCache
    from mk_runtime.decode.eager import EagerDecoder
    from mk_runtime.errors import DeviceFault
    from mk_runtime.runner.model_runner import ModelRunner

    def inject(owner, method, faults):
        sound = getattr(owner, method)

        def faulty(*args):
            with contextlib.suppress(OSError):
                fault = faults.get((folder / "fault").read_text())
                if isinstance(fault, Exception):
                    raise fault
                if fault:
                    fault()
            return sound(*args)

        setattr(owner, method, faulty)

    if os.environ.get("HEALTH_SECONDS"):
        http_server.HEALTH_CHECK_TIMEOUT = int(os.environ["HEALTH_SECONDS"])
    bug = ZeroDivisionError("a bug")
    decoding = {"kernel": DeviceFault(KERNEL_FAULT), "scheduler bug": bug}
    inject(EagerDecoder, "poll", decoding | {"scheduler hang": _hang, "exit": lambda: os._exit(0)})
    detokenizing = {"detokenizer bug": bug, "detokenizer hang": _hang}
    inject(DetokenizerManager, "handle_batch_token_id_out", detokenizing)
    inject(CheckedManager, "_handle_batch_output", {"tokenizer bug": bug, "HTTP hang": _hang})
    inject(refusals, "check_text_size", {"HTTP stall": _stall})
    inject(ModelRunner, "_load_weights", {"slow start": _wait_in_start_up(folder)})
    inject(ZmqLink, "receive", {"leaks": _leak_memory})
    release = PagedCache.release
    lost = []
    PagedCache.release = lambda *args: lost.append(args) if _leaked and not lost else release(*args)
    launch_server.main(flags)


def _leak_memory():
    """By the clock, so that a busy machine leaks as much."""
    now = int(time.monotonic() * 10)
    for tenth in range(max(_leaked, default=now - 1) + 1, now + 1):
        _leaked[tenth] = b"x" * 2**21


def _stall():
    end = time.thread_time() + 0.6
    while time.thread_time() < end:
        pass


def _hang():
    threading.Event().wait()


def _wait_in_start_up(folder):
    def wait():
        print("Waiting.", file=sys.stderr, flush=True)
        wait_until(lambda: not (folder / "fault").exists(), TIMEOUT)

    return wait
