"""Start-up choices, and how the scheduler process ends."""

import logging

import pytest
import torch

from mk_frontend.messages import Failed, Generate, ReachedLength, Rejected
from mk_frontend.options import Options
from mk_runtime.decode.eager import EagerDecoder
from mk_runtime.errors import DeviceFault, StartupError
from mk_runtime.scheduler import process
from support.checkpoints import small_checkpoint
from support.scripted_link import ScriptedLink, serve


def options(**flags):
    return Options(str(small_checkpoint()), **{"device": "cpu", "max_total_tokens": 1024} | flags)


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_without_a_gpu_the_log_says_what_runs_and_why(no_gpu, caplog):
    info = serve(options(device=None)).info
    assert (info.device, info.dtype, info.decode_backend) == ("cpu", "float32", "eager")
    warnings = " ".join(r.getMessage() for r in caplog.records if r.levelno == logging.WARNING)
    assert "runs on the CPU" in warnings
    assert "eager, because the megakernel cannot run here: it needs a Hopper GPU" in warnings


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"decode_backend": "megakernel"}, "--decode-backend megakernel cannot run"),
        ({"device": "cuda"}, "--device cuda"),
        ({"mem_fraction_static": 1e-9}, "--mem-fraction-static"),
    ],
)
def test_a_flag_that_cannot_be_honoured_stops_start_up(no_gpu, flags, named):
    with pytest.raises(StartupError, match=named):
        process.run(options(**flags), ScriptedLink([]))


def test_flags_reach_the_scheduler():
    flags = options(
        load_format="dummy",
        dtype="bfloat16",
        context_length=200,
        max_running_requests=3,
        chunked_prefill_size=50,
        swa_full_tokens_ratio=0.5,
        disable_radix_cache=True,
    )
    prompt = list(range(190))
    rounds = [[Generate("a", prompt, 50)], [Generate("b", prompt, 1), Generate("c", [1] * 200, 1)]]
    link = serve(flags, rounds)
    info = link.info
    assert (info.dtype, info.max_context, info.kv_tokens) == ("bfloat16", 200, 1024)
    assert (info.max_running_requests, info.chunked_prefill_size) == (3, 50)
    assert info.details["sliding_kv_tokens"] == 512
    assert (len(link.outputs["a"].tokens), link.outputs["a"].finish) == (10, ReachedLength())
    assert link.outputs["b"].cached_tokens == 0
    assert isinstance(link.outputs["c"].finish, Rejected)


def test_a_device_fault_fails_every_open_request_and_ends_the_process(monkeypatch, caplog):
    closed = []

    def fault(self, timeout):
        raise DeviceFault("SM 7 waited for counter 3.")

    class BreaksOnceReady(ScriptedLink):
        def ready(self, info, load):
            monkeypatch.setattr(EagerDecoder, "poll", fault)
            monkeypatch.setattr(EagerDecoder, "close", lambda self: closed.append(self))

    link = BreaksOnceReady([[Generate("running", [1], 9), Generate("queued", [2], 9)]])
    with pytest.raises(DeviceFault):
        process.run(options(max_running_requests=1), link)
    for name in ("running", "queued"):
        assert isinstance(link.outputs[name].finish, Failed)
        assert "counter 3" in link.outputs[name].finish.message
    assert "SM 7 waited for counter 3" in caplog.text
    assert closed
