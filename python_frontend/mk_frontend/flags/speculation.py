"""The flags of speculative decoding, and how SGLang's flags for a tree become a chain."""

import argparse
import math
from typing import Any

from mk_frontend.errors import StartupError
from mk_frontend.flags.parsing import count, index, number

DEFAULT_STEPS = 3


def add_speculation_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("speculative decoding").add_argument
    add(
        "--speculative-algorithm",
        type=str.upper,
        choices=["NGRAM", "EAGLE", "NEXTN", "NONE"],
        help="NGRAM drafts by prompt lookup. EAGLE, or NEXTN, drafts with a draft model as well "
        "(default: EAGLE if the model has an MTP layer, and else NONE)",
    )
    add(
        "--speculative-draft-model-path",
        "--speculative-draft-model",
        help="the EAGLE head: a folder, or a Hugging Face name (default: the MTP layer)",
    )
    add("--speculative-draft-model-revision", help="its branch, tag or commit")
    add("--speculative-num-steps", type=index, help=f"EAGLE's drafts (default: {DEFAULT_STEPS})")
    add("--speculative-eagle-topk", type=index, help="above 1 asks for a tree, and gets a chain")
    add(
        "--speculative-num-draft-tokens",
        type=count,
        help="positions a step, at most 8 (default: 8 for NGRAM, and one more than EAGLE's steps)",
    )
    add(
        "--speculative-fixed-length",
        action="store_true",
        help="always draft the full length, to measure a drafter",
    )
    add(
        "--simulate-accept-length",
        type=number(float, "a number from 1 up", lambda x: 1 <= x < math.inf),
        help="with dummy weights, accept this many tokens a step of EAGLE's",
    )
    add("--simulate-expert-pool", type=count, help="with dummy weights, use only so many experts")


def settle_speculation(values: dict[str, Any]) -> list[str]:
    """Leaves one length in the parsed flags, and returns the notices for the user."""
    steps, branches = values.pop("speculative_num_steps"), values.pop("speculative_eagle_topk")
    if values["speculative_algorithm"] == "NEXTN":
        values["speculative_algorithm"] = "EAGLE"
    _check_combination(values)
    if values["speculative_draft_model_path"] == values["model_path"]:  # That is, its MTP layer.
        values["speculative_draft_model_path"] = None
    if values["speculative_algorithm"] != "EAGLE":
        given = {"--speculative-num-steps": steps, "--speculative-eagle-topk": branches}
        unused = [flag for flag, value in given.items() if value is not None]
        return [f"Ignoring {flag}: it needs --speculative-algorithm EAGLE." for flag in unused]

    asked, is_tree = values["speculative_num_draft_tokens"], (branches or 1) > 1
    if steps is None:
        steps = DEFAULT_STEPS if asked is None or is_tree else asked - 1
    if steps == 0:
        raise StartupError("--speculative-num-steps must be at least 1, and draft tokens 2.")
    values["speculative_num_draft_tokens"] = steps + 1
    if is_tree:
        return [f"--speculative-eagle-topk {branches} asks for a tree: drafts are a chain here."]
    if asked not in (None, steps + 1):
        return [f"--speculative-num-draft-tokens becomes {steps + 1}, one more than the steps."]
    return []


def _check_combination(values: dict[str, Any]) -> None:
    algorithm = values["speculative_algorithm"]
    eagle = algorithm == "EAGLE", "--speculative-algorithm EAGLE"
    drafts = algorithm in ("NGRAM", "EAGLE"), "--speculative-algorithm NGRAM or EAGLE"
    dummy = values["load_format"] == "dummy", "--load-format dummy, since it changes the output"
    for name, (is_met, need) in [
        ("speculative_draft_model_path", eagle),
        ("speculative_draft_model_revision", eagle),
        ("speculative_fixed_length", drafts),
        ("simulate_accept_length", dummy),
        ("simulate_accept_length", eagle),
        ("simulate_expert_pool", dummy),
    ]:
        if values[name] and not is_met:
            raise StartupError(f"--{name.replace('_', '-')} needs {need}.")
