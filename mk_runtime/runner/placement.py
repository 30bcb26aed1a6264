"""Chooses the device, the dtype and the decode back end, and says why."""

import logging
from dataclasses import dataclass
from typing import Literal

import torch

from mk_frontend.options import Options
from mk_runtime.cuda import driver
from mk_runtime.errors import StartupError
from mk_runtime.megakernel.support import why_unsupported
from mk_runtime.models.spec import ModelSpec

log = logging.getLogger(__name__)

DecodeBackend = Literal["megakernel", "eager"]


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    backend: DecodeBackend

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.on_gpu else "CPU"


def choose_placement(options: Options, spec: ModelSpec) -> Placement:
    device = _choose_device(options)
    has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(False)
    dtype = getattr(torch, options.dtype or ("bfloat16" if has_bfloat16 else "float32"))
    backend = _choose_backend(options.decode_backend, spec, dtype, device)
    if backend == "eager" and options.simulate_expert_pool:
        raise StartupError("--simulate-expert-pool needs the megakernel.")
    return Placement(device, dtype, backend)


def check_draft_placement(draft: ModelSpec, placement: Placement) -> None:
    if placement.backend == "eager":
        return
    if obstacle := why_unsupported(draft, placement.dtype, placement.device, is_drafter=True):
        raise StartupError(
            f"The megakernel cannot run the draft model, since {obstacle}: do without it, or pass "
            "--decode-backend eager."
        )


def _choose_device(options: Options) -> torch.device:
    if options.device == "cpu":
        return torch.device("cpu")
    if options.device is None and not torch.cuda.is_available() and not driver.has_gpu():
        log.warning("No CUDA device was found, so the model runs on the CPU.")
        return torch.device("cpu")
    try:
        torch.cuda.init()
        torch.cuda.set_device(options.gpu_id)
    except (RuntimeError, AssertionError) as error:  # A build without CUDA asserts.
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise driver.unusable_gpu(f"PyTorch reports: {cause}") from error
    return torch.device("cuda", options.gpu_id)


def _choose_backend(
    wanted: DecodeBackend | None, spec: ModelSpec, dtype: torch.dtype, device: torch.device
) -> DecodeBackend:
    if wanted == "eager":
        log.info("Decode back end: eager, as --decode-backend asks.")
        return "eager"
    obstacle = why_unsupported(spec, dtype, device)
    if obstacle is None:
        log.info("Decode back end: megakernel.")
        return "megakernel"
    if wanted == "megakernel":
        raise StartupError(f"--decode-backend megakernel cannot run here: {obstacle}.")
    log.warning("Decode back end: eager, because the megakernel cannot run here: %s.", obstacle)
    return "eager"
