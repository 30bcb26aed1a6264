"""Train a small EAGLE head for a small model, on the model's own answers, in minutes on a CPU.

The head shows that drafting works with real weights. It is far too brief a training to serve with.
"""

import argparse
import itertools
import random
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from benchmark.eagle_head import FORMAT, EagleHead

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ASKS = ["Explain {}.", "Write a story about {}.", "Give me advice on {}.", "Why do we study {}?"]
TOPICS = """rivers, chess, cooking, sleep, money, trains, music, gardens, the moon, friendship,
running, history, computers, the weather, painting, languages, cats, medicine, cities, books,
electricity, the sea, school, travel, forests, coffee, mathematics, photography, farming, films"""
SEQUENCES_AT_ONCE = 60
BATCH = 6


@torch.no_grad()
def answers(target: Any, prompts: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The prompts' tokens with sampled answers, and the hidden state at all but the last."""
    cache, tokens, hidden = DynamicCache(), [prompts], []
    for _ in range(length):
        hidden.append(target.model(tokens[-1], past_key_values=cache).last_hidden_state)
        likely = target.lm_head(hidden[-1][:, -1]).float().topk(20)
        tokens.append(likely.indices.gather(1, (likely.values / 0.7).softmax(1).multinomial(1)))
    return torch.cat(tokens, 1), torch.cat(hidden, 1).float()


def make_data(target: Any, tokenizer: Any, count: int, length: int) -> list[tuple[Tensor, Tensor]]:
    """Prompts of one length go together, so that nothing needs padding."""
    questions = [ask.format(topic.strip()) for ask in ASKS for topic in TOPICS.split(",")]
    chats = [[{"role": "user", "content": each}] for each in random.choices(questions, k=count)]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    data: list[tuple[Tensor, Tensor]] = []
    for _, alike in itertools.groupby(sorted(prompts, key=len), key=len):
        for batch in torch.tensor(list(alike)).split(SEQUENCES_AT_ONCE):
            tokens, hidden = answers(target, batch, length)
            data += zip(tokens[:, -length - 8 :], hidden[:, -length - 7 :], strict=True)
    return data


def new_head(target: Any) -> EagleHead:
    shared = ["vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim"]
    config = {name: getattr(target.config, name) for name in [*shared, "rms_norm_eps"]}
    config |= {"num_hidden_layers": 1, "layer_types": ["full_attention"], "rope_theta": 10_000}
    return EagleHead(FORMAT | config | {"intermediate_size": 2 * config["hidden_size"]})


@torch.enable_grad()
def train(head: EagleHead, target: Any, data: list[tuple[Tensor, Tensor]], steps: int) -> None:
    """Matches the target's next hidden state, and its distribution over the data's tokens."""
    tokens, hidden = (torch.stack(part) for part in zip(*data, strict=True))
    embedding, output = target.get_input_embeddings().weight, target.lm_head.weight[tokens.unique()]
    # The projection learns on inputs of one size, and takes the factors in afterwards.
    gains = 1 / embedding[tokens].float().std(), 1 / hidden.std()
    head.model.norm.weight.data = hidden.square().mean((0, 1)).sqrt()
    optimizer = torch.optim.AdamW(
        head.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, steps, pct_start=0.05)
    for step in range(steps):
        rows = torch.randint(len(tokens), [BATCH])
        before, after = hidden[rows, :-1] * gains[1], hidden[rows, 1:]
        with torch.autocast("cpu", output.dtype, enabled=output.dtype != torch.float32):
            noisy = before + 0.2 * torch.randn_like(before)  # Later guesses start from a guess.
            guessed = head(embedding[tokens[rows, 1:-1]].float() * gains[0], noisy)
            logits, wanted = (F.linear(each, output).flatten(0, 1) for each in (guessed, after))
        loss = F.cross_entropy(logits.float(), wanted.float().softmax(1))
        loss = loss + 3 * F.smooth_l1_loss(guessed.float() * gains[1], after * gains[1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            agreed = (logits.argmax(1) == wanted.argmax(1)).float().mean()
            print(f"Step {step}: loss {loss.item():.2f}, {agreed:.0%} agree", flush=True)
    for half, gain in zip(head.model.fc.weight.data.chunk(2, 1), gains, strict=True):
        half.mul_(gain)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmark.train_draft_head", description=__doc__)
    add = parser.add_argument
    add("output", type=Path, help="the folder for the head")
    add("--model-path", default=MODEL, help=f"default: {MODEL}")
    add("--answers", type=int, default=360, help="to train on (default: 360)")
    add("--answer-tokens", type=int, default=96, help="default: 96")
    add("--steps", type=int, default=500, help="default: 500")
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="of the products")
    args = parser.parse_args()

    began = time.process_time()
    random.seed(0)
    torch.manual_seed(0)
    target = AutoModelForCausalLM.from_pretrained(args.model_path, dtype=args.dtype)
    tokenizer = AutoTokenizer.from_pretrained(args.model_path)
    data = make_data(target.requires_grad_(False), tokenizer, args.answers, args.answer_tokens)
    head = new_head(target)
    train(head, target, data, args.steps)
    head.save(args.output)
    print(f"Wrote {args.output}, after {time.process_time() - began:.0f} s of processor time.")


if __name__ == "__main__":
    main()
