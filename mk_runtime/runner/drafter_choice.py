"""Chooses the draft model: the one that the flags name, or else the target's own MTP layer."""

import logging
from dataclasses import replace
from pathlib import Path

from mk_frontend.flags.speculation import DEFAULT_STEPS
from mk_frontend.options import Options
from mk_runtime.errors import StartupError
from mk_runtime.models.drafts import qwen_mtp
from mk_runtime.models.drafts.config import read_draft_spec
from mk_runtime.models.drafts.mtp_weights import (
    check_mtp_tensors,
    dummy_mtp_weights,
    load_mtp_weights,
)
from mk_runtime.models.drafts.weights import (
    DraftWeights,
    check_draft_tensors,
    dummy_draft_weights,
    load_draft_weights,
)
from mk_runtime.models.spec import ModelSpec
from mk_runtime.models.weights import Weights
from mk_runtime.runner.placement import Placement, check_draft_placement

log = logging.getLogger(__name__)


def choose_drafter(
    options: Options, target: ModelSpec, placement: Placement
) -> tuple[Options, ModelSpec | None]:
    """The options with the choice filled in, so that None means no drafts, and any draft model."""
    if options.speculative_algorithm == "NONE":
        return replace(options, speculative_algorithm=None), None
    if options.speculative_algorithm == "NGRAM":
        return options, None
    if options.speculative_algorithm == "EAGLE":
        return options, _checked_spec(options, target, placement)
    if (positions := options.speculative_num_draft_tokens or DEFAULT_STEPS + 1) == 1:
        return options, None
    try:
        draft = _checked_spec(options, target, placement)
    except StartupError as error:  # Nobody asked for the layer, and the model runs without it.
        log.warning("There are no drafts, because the MTP layer cannot be used. %s", error)
        return options, None
    if draft is None:
        return options, None
    log.info("Drafting with the model's MTP layer. --speculative-algorithm none turns that off.")
    chosen = replace(options, speculative_algorithm="EAGLE", speculative_num_draft_tokens=positions)
    return chosen, draft


def draft_weights(options: Options, draft: ModelSpec, target: Weights) -> DraftWeights:
    is_mtp = draft.family == qwen_mtp.FAMILY
    if options.load_format == "dummy":
        return (dummy_mtp_weights if is_mtp else dummy_draft_weights)(draft, target)
    return (load_mtp_weights if is_mtp else load_draft_weights)(_folder(options), draft, target)


def _checked_spec(options: Options, target: ModelSpec, placement: Placement) -> ModelSpec | None:
    draft: ModelSpec | None
    if options.speculative_draft_model_path:
        draft, check_tensors = read_draft_spec(_folder(options), target), check_draft_tensors
    else:
        draft, check_tensors = qwen_mtp.read_mtp_spec(options, target), check_mtp_tensors
    if draft:
        check_draft_placement(draft, placement)
        if options.load_format != "dummy":
            check_tensors(_folder(options), draft)
    return draft


def _folder(options: Options) -> Path:
    return Path(options.speculative_draft_model_path or options.model_path)
