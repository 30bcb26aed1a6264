"""The link, over real sockets, with this test in the place of SGLang's processes."""

import multiprocessing
from array import array
from http import HTTPStatus
from types import SimpleNamespace

import msgspec
import pytest
import zmq
from sglang.srt.managers import io_struct as io
from sglang.srt.sampling.sampling_params import SamplingParams

from mk_frontend.ipc import link, stats
from mk_frontend.messages import Abort, Failed, Output, Rejected, SchedulerStats, ServerInfo

FACTS = ServerInfo("eager", "cpu", "float32", 100, 50, 640, 64, 8, 128)


@pytest.fixture
def ends(monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ipc")
    kinds = {"scheduler_input": zmq.PUSH, "tokenizer": zmq.PULL}
    addresses = {f"{name}_ipc_name": f"ipc://{folder}/{name}" for name in kinds}
    ports = SimpleNamespace(instance_id=folder.name, **addresses)
    writer = SimpleNamespace(write=lambda snapshot: None)
    monkeypatch.setattr(stats, "create_load_snapshot_writer", lambda *_, **__: writer)
    monkeypatch.setattr(stats, "get_observability", lambda: SimpleNamespace(enable_metrics=False))

    context = zmq.Context()
    context.rcvtimeo = 30_000
    sockets = {name: context.socket(kind) for name, kind in kinds.items()}
    for name, socket in sockets.items():
        socket.bind(addresses[f"{name}_ipc_name"])
    _reader, launcher = multiprocessing.Pipe(duplex=False)
    ours = link.ZmqLink(ports, launcher, tokenizer=None, seed=0)
    ours.ready(FACTS, SchedulerStats)

    def deliver(message):
        io.sock_send(sockets["scheduler_input"], message)
        return ours.receive(30)

    yield SimpleNamespace(
        link=ours, deliver=deliver, reply=lambda: io.sock_recv(sockets["tokenizer"])
    )
    ours._context.destroy(linger=0)
    context.destroy(linger=0)


def blank(kind, **values):
    required = [field.name for field in msgspec.structs.fields(kind) if field.required]
    return kind(**dict.fromkeys(required) | values)


def request(rid, **sampling):
    params = SamplingParams(**sampling)
    params.normalize(tokenizer=None)
    prompt = array("q", range(10))
    return blank(io.TokenizedGenerateReqInput, rid=rid, input_ids=prompt, sampling_params=params)


def test_sampling_parameters_in_our_terms(ends):
    (greedy,) = ends.deliver(request("a", temperature=0, max_new_tokens=None))
    assert (greedy.temperature, greedy.top_k, greedy.max_new_tokens) == (0, 0, 40)
    (sampled,) = ends.deliver(request("b", temperature=0.5, top_k=7, sampling_seed=-1))
    assert (sampled.temperature, sampled.top_k, sampled.seed) == (0.5, 7, 2**64 - 1)
    (unlimited,) = ends.deliver(request("c", top_k=-1))
    assert unlimited.top_k == 0
    assert unlimited.seed != greedy.seed


def test_an_abort_reaches_only_open_requests(ends):
    for rid in ("a1", "a10", "b"):
        ends.deliver(request(rid))
    assert ends.deliver(io.AbortReq(rid="a1")) == [Abort("a1")]
    ends.link.send([Output("a1", finish=Rejected("no")), Output("b", [1], finish=Failed("oh"))])
    assert ends.deliver(io.AbortReq(rid="a1")) == []
    assert ends.deliver(io.AbortReq(abort_all=True)) == [Abort("a10")]

    rejected, failed = (reason["status_code"] for reason in ends.reply().finished_reasons)
    assert rejected is HTTPStatus.BAD_REQUEST
    assert failed is HTTPStatus.INTERNAL_SERVER_ERROR


def test_a_health_check_runs_only_on_an_idle_scheduler(ends):
    assert len(ends.deliver(request("HEALTH_CHECK_1"))) == 1
    assert ends.deliver(request("HEALTH_CHECK_2")) == []
    assert ends.reply().rids == ["HEALTH_CHECK_2"]
