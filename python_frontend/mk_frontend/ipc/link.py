"""The scheduler process's sockets to SGLang's tokenizer and detokenizer."""

import dataclasses
import gc
import logging
import math
import random
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import zmq
from sglang.srt.constants import HEALTH_CHECK_RID_PREFIX
from sglang.srt.managers import io_struct as io
from sglang.srt.server_args import PortArgs
from sglang.srt.utils.network import get_zmq_socket

from mk_frontend.grammar.compiler import GrammarCompiler
from mk_frontend.grammar.queue import GrammarQueue
from mk_frontend.grammar.thinking import ThinkingMarkers
from mk_frontend.ipc import convert
from mk_frontend.ipc.held_outputs import HeldOutputs
from mk_frontend.ipc.stats import StatsPublisher
from mk_frontend.messages import (
    Abort,
    Aborted,
    Continue,
    Failed,
    FlushCache,
    Incoming,
    Output,
    Pause,
    SchedulerStats,
    ServerInfo,
)

logger = logging.getLogger(__name__)

GRAMMAR_POLL_SECONDS = 0.002


class ZmqLink:
    """Implements `messages.Link`. Without a tokenizer, tokens bypass the detokenizer."""

    _info: ServerInfo
    _stats: StatsPublisher

    def __init__(
        self,
        ports: PortArgs,
        launcher: Connection,
        tokenizer: Any,
        seed: int | None,
        reasoning_parser: str | None = None,
        compiler: GrammarCompiler | None = None,
    ) -> None:
        self._ports = ports
        self._launcher = launcher
        self._tokenizer = tokenizer
        self._seeds = random.Random(seed)
        self._markers = ThinkingMarkers.of(reasoning_parser, tokenizer)
        self._compiling = GrammarQueue(compiler, self._markers)
        self._open: dict[str, convert.OpenRequest] = {}
        self._held = HeldOutputs()
        self.beat: Callable[[], None] = lambda: None

        self._context = zmq.Context()
        self._requests = self._connect(zmq.PULL, ports.scheduler_input_ipc_name)
        self._replies = self._connect(zmq.PUSH, ports.tokenizer_ipc_name)
        self._outputs = self._replies
        if tokenizer is not None:
            self._outputs = self._connect(zmq.PUSH, ports.detokenizer_ipc_name)

    def ready(self, info: ServerInfo, load: Callable[[], SchedulerStats]) -> None:
        self._info = info
        self._stats = StatsPublisher(self._ports, info, load)
        self._launcher.send({"status": "ready", **_server_info(info)})

    def receive(self, timeout: float) -> list[Incoming]:
        self.beat()
        self._stats.publish_if_due()
        incoming: list[Incoming] = []
        if self._compiling:
            timeout = min(timeout, GRAMMAR_POLL_SECONDS)
        while self._requests.poll(math.ceil(timeout * 1000)):
            timeout = 0
            incoming += self._handle(io.sock_recv(self._requests))
        for compiled in self._compiling.take_compiled():
            if isinstance(compiled, Output):
                self.send([compiled])
            else:
                incoming.append(compiled)
                if compiled.stream:  # Its headers wait for word that the grammar has compiled.
                    io.sock_send(self._replies, io.HealthCheckOutput(rid=compiled.id))
        return incoming

    def send(self, outputs: Sequence[Output]) -> None:
        batch = []
        for output in outputs:
            state = self._open[output.id] if output.finish is None else self._open.pop(output.id)
            if output.tokens and not state.completion_tokens:
                self._stats.count_prompt(len(state.request.prompt), output.cached_tokens)
            self._stats.count_output(len(output.tokens))
            if due := output if state.request.stream else self._held.add(output):
                batch.append((state, due))
        if batch:
            io.sock_send(self._outputs, convert.output_batch(batch))

    def flushed(self, refusal: str | None = None) -> None:
        reply = io.FlushCacheReqOutput(success=refusal is None, message=refusal or "")
        io.sock_send(self._replies, reply)

    def text(self, tokens: Sequence[int], skip_special_tokens: bool) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=skip_special_tokens)

    def _connect(self, kind: zmq.SocketType, address: str) -> zmq.Socket[bytes]:
        return get_zmq_socket(self._context, kind, address, False)

    def _handle(self, message: Any) -> list[Incoming]:
        match message:
            case io.TokenizedGenerateReqInput():
                return self._admit(message)
            case io.BatchTokenizedGenerateReqInput():
                return [request for one in message.batch for request in self._admit(one)]
            case io.AbortReq(abort_all=True):
                return [abort for id in list(self._open) for abort in self._abort(id)]
            case io.AbortReq():
                # SGLang's scheduler takes this for a prefix, so that a client who drops request
                # "a1" ends "a10" too. We expand prefixes only in the route /abort_request.
                return self._abort(message.rid) if message.rid in self._open else []
            case io.FlushCacheReqInput():
                return [FlushCache()]
            case io.PauseGenerationReqInput():
                return [Pause(retract=message.mode == "retract")]
            case io.ContinueGenerationReqInput():
                return [Continue()]
            case io.GetInternalStateReq():
                state = self._stats.internal_state()
                io.sock_send(self._replies, io.GetInternalStateReqOutput(internal_state=state))
            case io.FreezeGCReq():
                gc.freeze()
                io.sock_send(self._outputs, message)
            case _:  # Only routes and methods that we refuse send any other message.
                raise TypeError(f"This server does not support {type(message).__name__}.")
        return []

    def _admit(self, message: io.TokenizedGenerateReqInput) -> list[Incoming]:
        try:
            return self._open_request(message)
        except Exception as error:  # The checks missed something, which costs this request alone.
            logger.exception("Request %r could not be admitted.", message.rid)
            self._open[message.rid] = convert.unreadable_request(message.rid)
            self.send([Output(message.rid, finish=Failed.to_start(error))])
            return []

    def _open_request(self, message: io.TokenizedGenerateReqInput) -> list[Incoming]:
        busy = bool(self._open)
        state = convert.open_request(message, self._info, self._seeds, self._markers)
        self._open[message.rid] = state
        if busy and message.rid.startswith(HEALTH_CHECK_RID_PREFIX):
            # Any answer shows that the loop is alive, and an abort does not pause the batch.
            self.send([Output(message.rid, finish=Aborted())])
            return []
        return [] if self._compiling.hold(state.request, message) else [state.request]

    def _abort(self, request_id: str) -> list[Incoming]:
        if not self._compiling.drop(request_id):
            return [Abort(request_id)]
        self.send([Output(request_id, finish=Aborted())])
        return []


def _server_info(info: ServerInfo) -> dict[str, Any]:
    """Under SGLang's names, where it has them."""
    fields = dataclasses.asdict(info)
    return {
        "context_length": fields.pop("max_context"),
        "max_req_input_len": info.max_context - 1,
        "max_total_num_tokens": fields.pop("kv_tokens"),
        **fields.pop("details"),
        **fields,
    }
