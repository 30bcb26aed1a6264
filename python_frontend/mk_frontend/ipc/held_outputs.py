"""Gathers the outputs of requests that are not streamed, to spare the other processes their work.

The first token goes at once, and later ones in runs, so that the latency metrics see them.
"""

from dataclasses import replace

from mk_frontend.messages import Output

TOKENS_A_MESSAGE = 32


class HeldOutputs:
    def __init__(self) -> None:
        self._held: dict[str, list[Output]] = {}

    def add(self, output: Output) -> Output | None:
        """Returns what is now due for that request, as one output."""
        is_first = output.id not in self._held
        held = self._held.setdefault(output.id, [])
        held.append(output)
        if output.finish is not None:
            del self._held[output.id]
        elif is_first or len(held) >= TOKENS_A_MESSAGE:
            self._held[output.id] = []
        else:
            return None
        tokens = [token for each in held for token in each.tokens]
        return replace(output, tokens=tokens, logprobs=[p for each in held for p in each.logprobs])
