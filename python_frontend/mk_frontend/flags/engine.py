"""The flags that choose the model, and those that the scheduler reads as `Options`."""

import argparse
import dataclasses
import math
from typing import Any

from mk_frontend.errors import StartupError
from mk_frontend.flags.parsing import count, index, json_object, number, ratio, share
from mk_frontend.limits import DEFAULT_QUEUED_REQUESTS
from mk_frontend.options import Options


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model-path", "--model", help="a folder, or a Hugging Face name")
    add("--revision", help="the branch, tag or commit of a Hugging Face model")
    add("--download-dir", help="where Hugging Face models are kept (default: the hub's cache)")
    add(
        "--json-model-override-args",
        type=json_object,
        default={},
        help="a JSON object whose fields replace those of config.json",
    )
    add(
        "--load-format",
        choices=["auto", "safetensors", "dummy"],
        default="auto",
        help="dummy makes random weights",
    )
    add("--device", choices=["auto", "cpu", "cuda"], help="default: the GPU, if there is one")
    add("--base-gpu-id", dest="gpu_id", type=index, default=0, help="which GPU (default: 0)")
    add("--dtype", choices=["auto", "bfloat16", "float32"], help="of weights and KV")
    add(
        "--quantization",
        choices=["fp8", "compressed-tensors"],
        help="fp8 quantises the MLPs as they load (default: as the checkpoint is stored)",
    )
    add(
        "--decode-backend",
        choices=["auto", "megakernel", "eager"],
        help="default: the megakernel, where it can run the model",
    )
    add("--skip-kernel-check", action="store_true", help="do not test the megakernel at the start")

    add = parser.add_argument_group("memory and batching").add_argument
    add("--context-length", type=count, help="the most tokens in a request, output included")
    add("--mem-fraction-static", type=share, help="the share of memory for weights and KV")
    add("--max-total-tokens", type=count, help="the most tokens of KV to allocate")
    add("--swa-full-tokens-ratio", type=ratio, help="sliding-window KV tokens per full KV token")
    add("--max-mamba-cache-size", type=count, help="slots for recurrent states and their snapshots")
    add("--max-running-requests", type=count, help="further requests wait")
    add(
        "--max-queued-requests",
        type=index,
        default=DEFAULT_QUEUED_REQUESTS,
        help=f"further requests get a 503 (default: {DEFAULT_QUEUED_REQUESTS})",
    )
    add(
        "--kv-cache-dtype",
        choices=["auto", "bf16", "bfloat16", "fp8_e4m3"],
        help="fp8_e4m3 halves the KV's bytes (default: --dtype)",
    )
    add(
        "--chunked-prefill-size",
        type=number(int, "a positive integer or -1", lambda n: n > 0 or n == -1),
        help="the most prompt tokens in one forward pass; -1 takes as many as it can",
    )
    add("--disable-radix-cache", action="store_true", help="reuse no KV between requests")

    add = parser.add_argument_group("prefix cache in host memory").add_argument
    add(
        "--enable-hierarchical-cache",
        "--enable-hicache",
        action="store_true",
        help="a GPU's default",
    )
    add("--disable-hierarchical-cache", action="store_true", help="keep KV on the device only")
    add("--hicache-ratio", type=ratio, help="its size over that of the device's pools (default: 2)")
    gigabytes = number(float, "0 or a positive number", lambda x: 0 <= x < math.inf)
    add("--hicache-size", type=gigabytes, default=0, help="its size in GB, in place of the ratio")


def take_options(values: dict[str, Any]) -> Options:
    """Removes the fields of `Options` from the parsed flags."""
    for name in ("device", "dtype", "decode_backend", "kv_cache_dtype"):
        if values[name] == "auto":
            values[name] = None
    if values["load_format"] == "safetensors":
        values["load_format"] = "auto"
    if values["kv_cache_dtype"] in ("bf16", "bfloat16"):
        if values["dtype"] == "float32":
            raise StartupError("--kv-cache-dtype bf16 needs --dtype bfloat16, not float32.")
        values["dtype"], values["kv_cache_dtype"] = "bfloat16", None
    for other in ("disable_hierarchical_cache", "disable_radix_cache"):
        if values["enable_hierarchical_cache"] and values[other]:
            flag = "--" + other.replace("_", "-")
            raise StartupError(f"--enable-hierarchical-cache and {flag} exclude each other.")
    return Options(**{field.name: values.pop(field.name) for field in dataclasses.fields(Options)})
