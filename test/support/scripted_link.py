"""Runs the scheduler process in the test's own, with a frontend that follows a script."""

import gc
from dataclasses import replace

import pytest

from mk_frontend.messages import Generate
from mk_runtime.scheduler import process


class ScriptedLink:
    """Sends each round of requests once the one before is answered, then shuts down."""

    def __init__(self, rounds):
        self.outputs = {}
        self.flush_refusals = []
        self._rounds = list(rounds)
        self._open = set()

    def ready(self, info, load):
        self.info = info

    def receive(self, timeout):
        if self._open:
            return []
        if not self._rounds:
            raise SystemExit
        messages = self._rounds.pop(0)
        self._open = {message.id for message in messages if isinstance(message, Generate)}
        return messages

    def send(self, outputs):
        for output in outputs:
            if before := self.outputs.get(output.id):
                output = replace(
                    output,
                    tokens=[*before.tokens, *output.tokens],
                    logprobs=[*before.logprobs, *output.logprobs],
                    prompt_logprobs=before.prompt_logprobs,
                )
            self.outputs[output.id] = output
            if output.finish:
                self._open.remove(output.id)

    def flushed(self, refusal=None):
        self.flush_refusals.append(refusal)

    def text(self, tokens, skip_special_tokens):
        raise AssertionError("These checkpoints have no tokenizer.")


def serve(options, rounds=()):
    link = ScriptedLink(rounds)
    with pytest.raises(SystemExit):
        process.run(options, link)
    gc.unfreeze()
    return link
