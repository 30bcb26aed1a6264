"""Compare the tokens a step that a server accepts with what its head's reference predicts.

The server needs a small model, its EAGLE head and --speculative-fixed-length. The answers are
greedy, and have nothing in their prompts to copy.
"""

import argparse
from array import array
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmark.agent_client import Client, argument_parser, open_session, post_json, report
from benchmark.conversations import Json
from benchmark.eagle_head import EagleHead
from mk_runtime.sizes import MAX_POSITIONS
from mk_runtime.speculative.prompt_lookup import LONG_MATCH, propose

QUESTIONS = [
    "What should I know before I adopt a dog?",
    "Describe how volcanoes form.",
    "Tell me a tale of a lighthouse keeper.",
    "How can I become better at public speaking?",
    "What is the point of philosophy?",
    "Introduce the game of football to a child.",
]


def count_steps(tokens: list[int], start: int, draft: Callable[[list[int]], list[int]]) -> int:
    """The steps that it takes to go on from the first `start` tokens to all of them."""
    steps = 0
    while start < len(tokens):
        for guess in [*draft(tokens[:start]), None]:
            start += 1
            if start == len(tokens) or guess != tokens[start - 1]:
                break
        steps += 1
    return steps


@torch.no_grad()
def predict_steps(target: Any, head: EagleHead, tokens: list[int], start: int, length: int) -> int:
    hidden = target.model(torch.tensor([tokens])).last_hidden_state[0]

    def draft(known: list[int]) -> list[int]:
        copied = look_up(known, length, shortest=LONG_MATCH)
        return copied or head.chain(target, known, hidden, length).argmax(1).tolist()

    return count_steps(tokens, start, draft)


def look_up(known: list[int], length: int, **options: int) -> list[int]:
    return propose(array("q", known), length, **options)


async def answer(client: Client, prompt: list[int], tokens: int) -> Json:
    sampling = {"temperature": 0, "max_new_tokens": tokens}
    body = {"input_ids": prompt, "sampling_params": sampling}
    return await post_json(client.session, "generate", body)


async def run(args: argparse.Namespace) -> Json:
    async with open_session(args) as session:
        client = await Client.connect(session)
        folder, length = client.server["model_path"], client.server["speculative_num_draft_tokens"]
        chats = [
            [{"role": "user", "content": question}] for question in QUESTIONS[: args.questions]
        ]
        tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        answers = [await answer(client, prompt, args.tokens) for prompt in prompts]
    target = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    head, steps = EagleHead.load(args.head), Counter[str]()
    for prompt, each in zip(prompts, answers, strict=True):
        tokens, start = prompt + each["output_ids"], len(prompt) + 1  # Prefill gives the first.
        steps["server"] += each["meta_info"]["spec_verify_ct"]
        steps["reference"] += predict_steps(target, head, tokens, start, length - 1)
        steps["prompt_lookup"] += count_steps(
            tokens, start, partial(look_up, length=MAX_POSITIONS - 1)
        )
    decoded = sum(len(each["output_ids"]) - 1 for each in answers)
    rates = {name: round(decoded / count, 3) for name, count in steps.items()}
    return {"tokens": decoded, "steps": steps, "tokens_a_step": rates}


def main() -> None:
    parser = argument_parser("benchmark.draft_acceptance", __doc__)
    parser.add_argument("--head", type=Path, required=True, help="the server's draft model")
    parser.add_argument("--questions", type=int, default=len(QUESTIONS), help="default: all 6")
    parser.add_argument("--tokens", type=int, default=64, help="of each answer (default: 64)")
    args = parser.parse_args()
    report(run(args), args.output)


if __name__ == "__main__":
    main()
