"""The soak's requests. Each is valid, and follows from the seed and its number alone."""

import json
import math
import random
from dataclasses import dataclass
from typing import Literal

from benchmark.conversations import Conversation, Json, source_text

Ending = Literal["finish", "abort", "disconnect"]

CHAT, COMPLETIONS = "v1/chat/completions", "v1/completions"
FAMILIES = 12
GRAMMARS = 8
# More than the chat template and the tools take, even at one token a byte.
TEMPLATE_TOKENS = 4096


@dataclass(frozen=True)
class Scale:
    vocabulary: int
    context: int
    usual_prompt: int
    """The longest but for one prompt in fifty."""
    longest_prompt: int
    longest_output: int
    has_text: bool

    @staticmethod
    def of(server: Json) -> "Scale":
        context = server["context_length"]
        sizes = (16_384, 131_072, 1024) if server["device"] == "cuda" else (1024, 4096, 64)
        usual, longest, output = (min(size, context // 2 - 1) for size in sizes)
        has_text = not server["skip_tokenizer_init"]
        return Scale(server["vocab_size"], context, usual, longest, output, has_text)


@dataclass(frozen=True)
class Job:
    route: str
    body: Json
    ending: Ending
    timeout: float
    """Seconds from the sending to an abort or a disconnect, unless `events` come first."""
    events: int
    answers: int
    most_tokens: int
    """Of each answer."""
    is_exact: bool = False
    """Nothing can stop an answer short of `most_tokens`."""
    pattern: str | None = None
    """What an answer matches, if it ends by itself."""


def make_job(scale: Scale, model: str, seed: int, number: int) -> Job:
    rng = random.Random(f"{seed} {number}")
    routes = {"generate": 10}
    if scale.has_text:
        routes[COMPLETIONS] = 2
    if scale.has_text and scale.context >= TEMPLATE_TOKENS + 2 * scale.longest_output:
        routes |= {CHAT: 5, "v1/messages": 1, "v1/responses": 1}
    (route,) = rng.choices(list(routes), list(routes.values()))
    prompt, output = _length(rng, scale.usual_prompt), _length(rng, scale.longest_output)
    # The first is the longest, so that the memory which it needs is not taken for growth.
    if number == 0 or rng.random() < 0.02:
        prompt = round(scale.longest_prompt * (rng.uniform(0.3, 1) if number else 1))
        route = "generate"
    # Requests of a family share a prefix, and the families change, so the cache must evict.
    family = f"{seed} {number // 200} {rng.randrange(FAMILIES)}"
    endings: list[Ending] = ["finish", "abort", "disconnect"]
    (ending,) = rng.choices(endings, [8, 1, 1]) if number else endings[:1]

    body: Json = {"stream": rng.random() < 0.6}
    options: Json = {}
    pattern = None
    if route in ("generate", COMPLETIONS, CHAT):
        body["rid"] = f"soak-{seed}-{number}."  # An abort takes this for a prefix.
        options = _sampling(rng, scale, output)
        if scale.has_text and rng.random() < 0.2:
            grammar, pattern = _grammar(rng)
            options |= grammar
        elif scale.has_text and rng.random() < 0.2:
            options |= rng.choice([{"stop": ["\n\n", " the"]}, {"stop_regex": r"[.!?]\s"}])
        else:
            options["ignore_eos"] = rng.random() < 0.7
    elif ending == "abort":
        ending = "disconnect"

    if route == "generate":
        body |= _native(rng, _ids(rng, scale, family, prompt), output, options)
    elif route == COMPLETIONS:
        body |= {"model": model, "prompt": _ids(rng, scale, family, prompt), "max_tokens": output}
        body |= _openai_names(options)
    else:
        body |= {"model": model} | _chat(rng, scale, route, family, prompt, output, options)
    timeout, events = rng.expovariate(0.5), rng.randint(1, output)
    answers, is_exact = options.get("n", 1), options.get("ignore_eos", False)
    pattern = None if route == CHAT else pattern  # A chat may think first.
    return Job(route, body, ending, timeout, events, answers, output, is_exact, pattern)


def _length(rng: random.Random, longest: int) -> int:
    """Each doubling is equally likely over the top six, and a few are at the very bottom."""
    if rng.random() < 0.05:
        return min(longest, rng.randint(1, 3))
    return math.ceil(longest * 2 ** rng.uniform(-6, 0))


def _ids(rng: random.Random, scale: Scale, family: str, length: int) -> list[int]:
    vocabulary = range(scale.vocabulary)
    shared = rng.choice([0, rng.randint(0, length), length])
    ids = random.Random(family).choices(vocabulary, k=shared)
    return ids + rng.choices(vocabulary, k=length - shared)


def _sampling(rng: random.Random, scale: Scale, output: int) -> Json:
    options = {
        "top_p": rng.uniform(0.1, 1),
        "top_k": rng.choice([1, 20, 400]),
        "min_p": rng.uniform(0, 0.3),
        "frequency_penalty": rng.uniform(-1, 2),
        "presence_penalty": rng.uniform(-1, 2),
        "repetition_penalty": rng.uniform(0.8, 1.5),
        "logit_bias": {str(rng.randrange(scale.vocabulary)): rng.uniform(-9, 9) for _ in range(4)},
        "min_new_tokens": rng.randint(0, output),
        "sampling_seed": rng.getrandbits(62),
        "n": rng.randint(2, 4),
    }
    chosen = {name: value for name, value in options.items() if rng.random() < 0.15}
    return chosen | {"temperature": rng.choice([0, 0.7, 1, 1.5])}


def _grammar(rng: random.Random) -> tuple[Json, str]:
    count = rng.randint(1, GRAMMARS)
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": count}
    grammars = [
        ({"regex": f"[a-f]{{{count}}}-[0-9]"}, f"[a-f]{{{count}}}-[0-9]"),
        ({"ebnf": f'root ::= ("yes" | "no") "{count}"'}, f"(yes|no){count}"),
        ({"json_schema": json.dumps(schema)}, r"\[\s*(true|false)(\s*,\s*(true|false))*\s*\]"),
    ]
    return rng.choice(grammars)


def _native(rng: random.Random, ids: list[int], output: int, options: Json) -> Json:
    body: Json = {"input_ids": ids, "sampling_params": options | {"max_new_tokens": output}}
    if rng.random() < 0.2:
        body |= {"return_logprob": True, "top_logprobs_num": rng.choice([0, 5])}
        if rng.random() < 0.3:
            body["logprob_start_len"] = max(0, len(ids) - rng.randint(1, 100))
    return body


def _openai_names(options: Json) -> Json:
    names = {"min_new_tokens": "min_tokens", "sampling_seed": "seed"}
    renamed = {names.get(name, name): value for name, value in options.items()}
    if schema := renamed.pop("json_schema", None):
        wanted = {"name": "flags", "schema": json.loads(schema)}
        renamed["response_format"] = {"type": "json_schema", "json_schema": wanted}
    return renamed


def _chat(
    rng: random.Random,
    scale: Scale,
    route: str,
    family: str,
    prompt: int,
    output: int,
    options: Json,
) -> Json:
    """A family's conversations are the same but for their number of turns."""
    conversation = Conversation(source_text(random.Random(family), 200), random.Random(family))
    conversation.tools = conversation.tools[:2]
    turn = scale.usual_prompt // 4
    # A character may be escaped twice, and take a token for each byte.
    room = (scale.context - TEMPLATE_TOKENS - output) // 4
    for _ in range(min(3 * prompt, room) // turn):
        conversation.add_turn(turn)
    if route == "v1/messages":
        return conversation.as_messages() | {"max_tokens": output}
    if route == "v1/responses":
        return conversation.as_responses() | {"max_output_tokens": output}
    body = conversation.as_chat() | _openai_names(options) | {"max_tokens": output}
    return body | {"chat_template_kwargs": {"reasoning": rng.random() < 0.5}}
