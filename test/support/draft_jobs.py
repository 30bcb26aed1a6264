"""What the reference EAGLE head writes and computes."""

import torch


def random_head(config):
    from benchmark.eagle_head import FORMAT, EagleHead

    torch.manual_seed(0)
    head = EagleHead(FORMAT | config).requires_grad_(False)
    for name, parameter in head.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(0, 0.3)
        elif parameter.ndim == 1:
            parameter.uniform_(0.5, 1.5)
        else:
            parameter.normal_(0, 1.5 * parameter.shape[-1] ** -0.5)
    return head.eval()


def write_head(output, config):
    random_head(config).save(output)


def chains(target_folder, head_folder, sequences, count):
    """For each sequence, the logits of `count` greedy guesses after it."""
    from transformers import AutoModelForCausalLM

    from benchmark.eagle_head import EagleHead

    target = AutoModelForCausalLM.from_pretrained(target_folder, dtype="float32")
    head, known = EagleHead.load(head_folder), []
    results = {}
    for tokens in sorted(map(tuple, sequences), key=lambda each: (each, len(each)), reverse=True):
        if tuple(known[: len(tokens)]) != tokens:
            known = list(tokens)
            hidden = target.model(torch.tensor([known])).last_hidden_state[0]
        results[tokens] = head.chain(target, tokens, hidden, count)
    return torch.stack([results[tuple(tokens)] for tokens in sequences])
