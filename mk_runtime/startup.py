"""From parsed flags to what the frontend needs, through the checks that take only a moment."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mk_frontend import preflight
from mk_frontend.chat.parser_choice import parsers_for, template_text
from mk_frontend.flags import Flags
from mk_frontend.messages import Link
from mk_frontend.options import Options
from mk_frontend.sglang_compat.cache_folders import check_cache_folders
from mk_frontend.sglang_compat.table import check_sglang
from mk_runtime.cuda import driver
from mk_runtime.errors import StartupError
from mk_runtime.forward.attention.flashinfer_build import configure_flashinfer
from mk_runtime.jit import check_compilers
from mk_runtime.models.config import eos_token_ids, read_spec
from mk_runtime.models.drafts.config import DRAFT_FLAG, read_draft_spec
from mk_runtime.models.drafts.qwen_mtp import read_mtp_spec
from mk_runtime.models.hub import model_folder
from mk_runtime.models.loader.shards import stored_tensors
from mk_runtime.models.spec import ModelSpec

PARSER_FIELDS = ("reasoning_parser", "tool_call_parser")


def prepare(flags: Flags) -> tuple[Options, dict[str, Any], Callable[[Link], None]]:
    """The scheduler's options, SGLang's settings and the scheduler. Downloads the model."""
    options, settings = flags.options, dict(flags.server)
    check_sglang()
    check_cache_folders()
    _check_machine(options)

    needs_weights = options.load_format != "dummy"
    overrides = options.json_model_override_args
    find_model = functools.partial(
        model_folder,
        options.model_path,
        revision=flags.revision,
        download_dir=flags.download_dir,
        overrides=overrides,
    )
    if options.speculative_draft_model_path:
        draft = _draft_folder(flags, read_spec(find_model(weights=False), overrides=overrides))
        options = dataclasses.replace(options, speculative_draft_model_path=str(draft))
    folder = find_model(weights=needs_weights)
    spec = read_spec(folder, overrides=overrides)
    if not spec.quantization and options.quantization == "compressed-tensors":
        raise StartupError(f"--quantization compressed-tensors: {folder} is not stored that way.")
    options = dataclasses.replace(options, model_path=str(folder.absolute()))
    eos_token_ids(folder)
    if needs_weights:
        stored_tensors(folder)
    if options.speculative_algorithm == "EAGLE" and not options.speculative_draft_model_path:
        read_mtp_spec(options, spec)
    preflight.check_model_files(folder)
    tokenizer = Path(settings["tokenizer_path"] or folder).expanduser().absolute()
    settings["tokenizer_path"] = str(tokenizer)
    own: dict[str, str | None] = {}
    if not settings["skip_tokenizer_init"]:
        preflight.check_tokenizer_files(tokenizer)
        own = parsers_for(template_text(tokenizer, settings["chat_template"]))
    for name in PARSER_FIELDS:
        settings[name] = _choose_parser(settings[name], own.get(name))
    return options, settings, functools.partial(_run_scheduler, options)


def _draft_folder(flags: Flags, target: ModelSpec) -> Path:
    folder = model_folder(
        flags.options.speculative_draft_model_path or "",
        weights=flags.options.load_format != "dummy",
        revision=flags.draft_revision,
        download_dir=flags.download_dir,
        flag=DRAFT_FLAG,
        check=lambda found: read_draft_spec(found, target),
    )
    read_draft_spec(folder, target)
    return folder.absolute()


def _check_machine(options: Options) -> None:
    on_gpu = options.device == "cuda" or (options.device is None and driver.has_gpu())
    on_hopper = on_gpu and driver.compute_capability(options.gpu_id) == (9, 0)
    wants_megakernel = options.decode_backend == "megakernel"
    if wants_megakernel or (on_hopper and options.dtype != "float32"):
        check_compilers()
        if not on_hopper:
            raise StartupError("--decode-backend megakernel needs a Hopper GPU.")
        configure_flashinfer()  # SGLang may import FlashInfer before the scheduler does.


def _choose_parser(asked: str | None, own: str | None) -> str | None:
    if asked in (None, "auto"):
        return own or asked
    return None if asked == "none" else asked


def _run_scheduler(options: Options, link: Link) -> None:
    from mk_runtime.scheduler.process import run

    run(options, link)
