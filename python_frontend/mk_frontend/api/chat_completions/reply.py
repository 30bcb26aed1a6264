"""Writes a reply of `/v1/chat/completions`."""

from collections import defaultdict
from collections.abc import Mapping

from mk_frontend.api.choices import ChoicesReply, ending
from mk_frontend.api.generation import Step, event
from mk_frontend.api.model import Turn
from mk_frontend.chat.answer import Block, Delta
from mk_frontend.chat.conversation import Json


class ChatReply(ChoicesReply):
    def __init__(self, turn: Turn, headers: Mapping[str, str]) -> None:
        options = turn.options
        super().__init__(options, turn.model.settings, "chat.completion", "chat.completion.chunk")
        self._turn = turn
        self._gives_input, self._gives_output = (
            getattr(options, f"return_{side}_ids_in_sglext")
            or headers.get(f"x-sglext-return-{side}-ids") == "1"
            for side in ("input", "output")
        )
        self._frames_ids = headers.get("x-sglext-ids-framed") == "1"
        self._ids: dict[int, list[int]] = defaultdict(list)
        self._held: dict[int, list[str]] = defaultdict(list)
        self._begun: set[Block] = set()

    @property
    def needs_prompt_ids(self) -> bool:
        return self._gives_input or self._gives_prompt_in_choices

    @property
    def _gives_prompt_in_choices(self) -> bool:
        return self._options.return_prompt_token_ids or self._options.return_token_ids

    def _choice(self, step: Step) -> Json:
        self._read(step)
        answer, options = self._turn.answers[step.index], self._options
        message: Json = {
            "role": "assistant",
            "content": answer.joined("text"),
            "reasoning_content": answer.joined("reasoning") or None,
        }
        if answer.calls:
            message["tool_calls"] = [_call(call, call.text) for call in answer.calls]
        choice = {"index": step.index, "message": message, "logprobs": self._logprobs(step)}
        if self._gives_prompt_in_choices:
            choice["prompt_token_ids"] = step.prompt_ids
        if options.return_token_ids:
            choice["response_token_ids"] = step.ids
        if options.return_meta_info:
            choice["meta_info"] = step.meta
        return choice | self._ending(step)

    def _chunks(self, step: Step) -> list[Json]:
        opening: list[Json] = []
        if step.index not in self._turn.answers:
            opening.append({"role": "assistant", "content": ""})
        deltas = self._deltas(step, self._read(step))
        if step.logprobs and not deltas:  # Its tokens were markers.
            deltas.append({})
        choices = [_chunk(step.index, delta) for delta in opening + deltas]
        if step.logprobs:
            choices[len(opening)]["logprobs"] = self._logprobs(step)
        if step.finish:
            choices.append(_chunk(step.index, {}) | self._ending(step))
        return choices

    def _empty_choice(self) -> Json:
        return _chunk(0, {"content": ""})

    def _read(self, step: Step) -> list[Delta]:
        if self._gives_output:
            self._ids[step.index] += step.ids
        return self._turn.read(step)

    def _deltas(self, step: Step, deltas: list[Delta]) -> list[Json]:
        thoughts = self._held[step.index]
        written: list[Json] = []
        for block, text in deltas:
            if block.kind == "reasoning":
                thoughts.append(text)
            elif block.kind == "text":
                written.append({"content": text})
            else:
                call = _call(block, text, is_first=block not in self._begun)
                written.append({"role": None, "content": None, "tool_calls": [call]})
                self._begun.add(block)
        if thoughts and (self._options.stream_reasoning or written or step.finish):
            written.insert(0, {"reasoning_content": "".join(thoughts)})
            thoughts.clear()
        return written

    def _logprobs(self, step: Step) -> Json | None:
        entries = self._turn.model.vocabulary.entries(step.logprobs)
        return {"content": entries} if self._options.logprobs else None

    def _ending(self, step: Step) -> Json:
        has_calls = self._turn.answers[step.index].awaits_results(step.meta["finish_reason"])
        return ending(step.finish) | ({"finish_reason": "tool_calls"} if has_calls else {})

    def _extension(self, steps: list[Step]) -> Json:
        is_apart = self._frames_ids and self._options.stream
        return super()._extension(steps) | ({} if is_apart else self._token_ids(steps))

    def _extension_events(self, steps: list[Step]) -> bytes:
        events = super()._extension_events(steps)
        if self._frames_ids and (ids := self._token_ids(steps)):
            events += event(self._head | {"choices": [], "sglext": ids}, "sglext_ids")
        return events

    def _token_ids(self, steps: list[Step]) -> Json:
        ids: Json = {"input_ids": steps[0].prompt_ids} if self._gives_input else {}
        if self._gives_output:
            ids["output_ids"] = [self._ids[step.index] for step in steps]
        return ids


def _chunk(index: int, delta: Json) -> Json:
    delta = {"reasoning_content": None} | delta
    return {"index": index, "delta": delta, "logprobs": None} | ending(None)


def _call(call: Block, arguments: str, is_first: bool = True) -> Json:
    id, name = (call.id, call.name) if is_first else (None, None)
    function = {"name": name, "arguments": arguments}
    return {"id": id, "index": call.number, "type": "function", "function": function}
