"""Compare a running server's logprobs with transformers' on the same checkpoint.

The server continues a ragged batch of prompts. transformers then scores the same tokens, by default
on the CPU, since the server holds the GPU. Exits with 1 if they differ by more than the tolerance.
"""

import argparse
import inspect
import json
import random
import sys
import urllib.error
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from mk_frontend.direct import open_direct
from mk_runtime.errors import StartupError
from mk_runtime.models.config import read_config, read_spec, with_overrides
from mk_runtime.models.hub import model_folder
from mk_runtime.models.loader.memory import free_bytes, weight_bytes
from mk_runtime.models.spec import ModelSpec

PROMPT_LENGTHS = (20, 63, 200)
PAST_THE_WINDOW = 200
SCORED_PROMPT_TOKENS = 128
TOP = 5

Candidates = list[tuple[float, int, None]]
"""The likeliest tokens at one position, as `/generate` lists them: (logprob, id, text)."""


def main(argv: Sequence[str] | None = None) -> None:
    args = _parse_arguments(argv)
    try:
        passed = _compare(args)
    except StartupError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    sys.exit(0 if passed else 1)


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="mk-runtime compare", description=__doc__)
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:30000")
    add("--api-key")
    add("--model-path", help="a folder or a Hugging Face name (default: the server's folder)")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="where transformers runs")
    add("--dtype", choices=["bfloat16", "float32"], help="transformers' (default: the server's)")
    add("--new-tokens", type=int, default=64, help="to decode for each prompt (default: 64)")
    add("--tolerance", type=float, help="of the mean (default: 0.001 in float32, or else 0.15)")
    args = parser.parse_args(argv)
    if args.new_tokens < 2:
        parser.error("--new-tokens must be at least 2, since prefill gives the first")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU")
    return args


def _compare(args: argparse.Namespace) -> bool:
    server = _call(args, "/server_info")
    if server["load_format"] == "dummy":
        raise StartupError("The server has random weights (--load-format dummy).")
    overrides = json.loads(server.get("json_model_override_args", "{}"))
    folder = model_folder(
        args.model_path or server["model_path"], weights=True, overrides=overrides
    )
    spec, dtype = read_spec(folder, overrides=overrides), args.dtype or server["dtype"]
    needed, free = weight_bytes(spec, getattr(torch, dtype)), free_bytes(torch.device("cpu"))
    if needed > free:
        raise StartupError(
            f"transformers needs {needed / 2**30:.1f} GiB of host memory for the weights in "
            f"{dtype}, and {free / 2**30:.1f} GiB is free."
        )

    prompts = _prompts(folder, spec, longest=server["context_length"] - args.new_tokens)
    starts = [max(len(prompt) - SCORED_PROMPT_TOKENS, 0) for prompt in prompts]
    # Temperature 1 leaves the logprobs as the model gives them.
    sampling = {"temperature": 1, "max_new_tokens": args.new_tokens, "ignore_eos": True}
    request = {
        "input_ids": prompts,
        "sampling_params": sampling | {"sampling_seed": 0},
        "return_logprob": True,
        "logprob_start_len": starts,
        "top_logprobs_num": TOP,
    }
    answers = _call(args, "/generate", request)

    config = AutoConfig.for_model(**with_overrides(read_config(folder), overrides))
    model = AutoModelForCausalLM.from_pretrained(
        folder, config=config, dtype=dtype, use_safetensors=True
    )
    model = model.to(args.device).eval()
    prefill, decode = [], []
    for prompt, answer in zip(tqdm(prompts, desc="transformers"), answers, strict=True):
        meta = answer["meta_info"]
        served = meta["input_top_logprobs"][1:] + meta["output_top_logprobs"]
        differences = _differences(model, prompt + answer["output_ids"], served)
        decoded = len(answer["output_ids"]) - 1
        prefill.append(differences[:-decoded])
        decode.append(differences[-decoded:])

    tolerance = args.tolerance
    if tolerance is None:
        tolerance = 1e-3 if dtype == server["dtype"] == "float32" else 0.15
    print(f"Server: {server['dtype']}, {server['decode_backend']} decode. transformers: {dtype}.")
    print(f"Prompts of {', '.join(str(len(prompt)) for prompt in prompts)} tokens.")
    print(f"Absolute difference in the logprobs of the {TOP} likeliest tokens:")
    means = [_report("prefill", torch.cat(prefill)), _report("decode", torch.cat(decode))]
    passed = all(mean <= tolerance for mean in means)
    print(f"{'PASS' if passed else 'FAIL'}: the tolerance for each mean is {tolerance}.")
    return passed


def _prompts(folder: Path, spec: ModelSpec, longest: int) -> list[list[int]]:
    """Python source, which every machine has, or random ids where there is no tokenizer."""
    if longest < 2:
        raise StartupError("--new-tokens leaves no room for a prompt in the server's context.")
    lengths = [*PROMPT_LENGTHS, *([spec.window + PAST_THE_WINDOW] if spec.window else [])]
    lengths = [min(length, longest) for length in lengths]
    if not (folder / "tokenizer.json").exists():
        draw = random.Random(0)
        return [draw.choices(range(spec.vocab_size), k=length) for length in lengths]
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    return [
        tokenizer(inspect.getsource(module), truncation=True, max_length=length).input_ids
        for length, module in zip(lengths, (json, random, inspect, argparse), strict=False)
    ]


@torch.no_grad()
def _differences(model: Any, tokens: list[int], served: list[Candidates]) -> torch.Tensor:
    """[position, candidate], where `served` is for the last positions of `tokens`."""
    inputs = torch.tensor([tokens[:-1]], device=model.device)
    logits = model(inputs, logits_to_keep=len(served), use_cache=False).logits[0]
    ids = torch.tensor([[token for _, token, _ in candidates] for candidates in served])
    logprobs = torch.tensor([[logprob for logprob, _, _ in candidates] for candidates in served])
    return (logits.float().log_softmax(-1).cpu().gather(1, ids) - logprobs).abs()


def _report(phase: str, differences: torch.Tensor) -> float:
    print(
        f"  {phase:8}{len(differences):5} positions   mean {differences.mean():.2e}   "
        f"median {differences.median():.2e}   largest {differences.max():.2e}"
    )
    return float(differences.mean())


def _call(args: argparse.Namespace, route: str, body: object = None) -> Any:
    url = args.url.rstrip("/").removesuffix("/v1") + route
    headers = {"Content-Type": "application/json"}
    if args.api_key:
        headers["Authorization"] = f"Bearer {args.api_key}"
    data = None if body is None else json.dumps(body).encode()
    try:
        with open_direct(urllib.request.Request(url, data, headers)) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        raise StartupError(f"{url} answered {error.code}: {error.read(500).decode()}") from None
    except (OSError, ValueError) as error:
        raise StartupError(f"No server answers at {url}: {error}.") from None


if __name__ == "__main__":
    main()
