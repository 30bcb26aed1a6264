"""Turns what a template cannot show into the nearest thing that it can, in the same place.

Messages here are the dicts that templates read. No step rewrites earlier turns as a chat grows.
"""

import itertools
import json
from collections.abc import Iterator

from mk_frontend.chat.abilities import Abilities
from mk_frontend.chat.conversation import Json
from mk_frontend.chat.escaping import BLANK, JOIN

# What templates write between two messages of the assistant, and what one turn has there instead.
_SEAMS = {
    "<|END_TEXT|><|END_OF_TURN_TOKEN|><|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>": "<|END_TEXT|>",
    "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n": "<|python_tag|>",
}


def fit(messages: list[Json], tools: list[Json], can: Abilities) -> list[Json]:
    system = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    turns = messages[len(system) :]
    if tools and not can.tools:
        lines = [json.dumps(tool["function"], ensure_ascii=False) for tool in tools]
        system.append(_message("system", "\n".join(["The tools are:", *lines])))
    if len(system) > 1 and not (can.late_system and can.any_opening and can.tools):
        system = [_merged(system)]
    if not can.system:
        system, turns = [], system + turns
    if not can.late_system:
        turns = [turn | {"role": "user"} if turn["role"] == "system" else turn for turn in turns]

    if not can.calls:
        turns = list(map(_calls_as_text, turns))
    if not can.several_calls:
        turns = list(_one_call_a_turn(turns))
    if not can.text_with_calls:
        turns = list(_text_before_calls(turns))

    opens_wrongly = tools and not can.any_opening and not (turns and turns[0]["role"] == "user")
    if opens_wrongly or not (can.no_user or any(map(_is_question, turns))):
        turns = [_message("user", ""), *turns]
    if not can.repeated_roles:
        turns = list(_alternating(turns))
    return system + turns


def close_seams(prompt: str) -> str:
    """Removes the marks that stood in the messages for the template's sake."""
    if JOIN in prompt:
        for seam, within_a_turn in _SEAMS.items():
            prompt = prompt.replace(JOIN + seam, within_a_turn)
    return prompt.replace(JOIN, "").replace(BLANK, "")


def _message(role: str, text: str) -> Json:
    return {"role": role, "content": text}


def _is_question(turn: Json) -> bool:
    """Qwen's templates take a user's message for a tool's result if it is spelt like one."""
    text = turn["content"].strip()
    is_result = text.startswith("<tool_response>") and text.endswith("</tool_response>")
    return turn["role"] == "user" and not is_result


def _merged(messages: list[Json]) -> Json:
    return _message(messages[0]["role"], "\n\n".join(each["content"] for each in messages))


def _alternating(turns: list[Json]) -> Iterator[Json]:
    for role, group in itertools.groupby(turns, lambda turn: turn["role"]):
        run = list(group)
        yield from run if role == "tool" or "tool_calls" in run[-1] else [_merged(run)]


def _calls_as_text(turn: Json) -> Json:
    if turn["role"] == "tool":
        return _message("user", f"The tool's result:\n{turn['content']}")
    if "tool_calls" not in turn:
        return turn
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn["tool_calls"]]
    return _message("assistant", "\n".join(filter(None, [turn["content"], *calls])))


def _one_call_a_turn(turns: list[Json]) -> Iterator[Json]:
    """Each further call comes after the result of the one before."""
    waiting: list[Json] = []
    for turn in turns:
        while waiting and turn["role"] != "tool":
            yield waiting.pop()
        if len(turn.get("tool_calls", ())) > 1:
            first, *others = turn["tool_calls"]
            turn = turn | {"tool_calls": [first]}
            waiting = [_message("assistant", "") | {"tool_calls": [c]} for c in reversed(others)]
        yield turn
        if waiting and turn["role"] == "tool":
            yield waiting.pop()
    yield from reversed(waiting)


def _text_before_calls(turns: list[Json]) -> Iterator[Json]:
    """As two messages, which `close_seams` makes one turn again."""
    for turn in turns:
        if turn["content"] and "tool_calls" in turn:
            text = turn | {"content": turn["content"] + JOIN}
            calls = text.pop("tool_calls")
            yield text
            yield _message("assistant", "") | {"tool_calls": calls}
        else:
            yield turn
