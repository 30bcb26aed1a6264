"""The scheduler process with a small hybrid's MTP layer, against one of transformers' layers."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from mk_frontend.flags import parse_flags
from mk_frontend.messages import Generate
from mk_frontend.options import Options
from mk_runtime.errors import StartupError
from mk_runtime.models.config import read_spec
from mk_runtime.runner import drafter_choice, placement
from mk_runtime.runner.placement import Placement
from mk_runtime.startup import prepare
from speculative.test_draft_model import (  # noqa: F401
    DRAFTS,
    chains,
    prompt,
    untimed,
    varied_requests,
)
from support.checkpoints import small_checkpoint
from support.draft_heads import block_fp8_with_mtp, reference_mtp_chains, with_mtp
from support.scripted_link import serve

pytestmark = pytest.mark.slow

EAGER = Placement(torch.device("cpu"), torch.float32, "eager")


def options(folder, **changes):
    sizes = {"max_total_tokens": 768, "max_mamba_cache_size": 12}
    return Options(str(folder), device="cpu", **sizes | changes)


def assert_as_the_reference(guessed, folder):
    """It checks every guess near a page's edge, and a share of the others."""
    checked = [each for i, each in enumerate(guessed) if (len(each) + 1) % 64 < 5 or i % 16 == 0]
    assert len(checked) >= 4
    references = reference_mtp_chains(folder, checked, DRAFTS)
    for tokens, expected in zip(checked, references, strict=True):
        for logits in guessed[tokens]:
            torch.testing.assert_close(logits, expected[: len(logits)], atol=1e-3, rtol=0)


def test_logits_cold_from_snapshots_preempted_and_from_the_host(chains):  # noqa: F811
    folder, long = with_mtp(small_checkpoint("qwen3_5")), prompt(150, seed=1)
    # Simulated acceptance mixes accepted and rejected guesses, which a random layer would not.
    flags = {"simulate_accept_length": 2.3, "chunked_prefill_size": 90, "hicache_ratio": 4}
    rounds = [
        [Generate("cold", long, 48), Generate("one", [7], 8)],
        [Generate("warm", long[:129], 8)],
        [Generate(f"crowded{i}", prompt(100, seed=10 + i), 160) for i in range(3)],
        [Generate("restored", long[:129], 8)],
    ]
    outputs = serve(options(folder, **flags), rounds).outputs

    assert outputs["warm"].cached_tokens == 128
    assert any(outputs[f"crowded{i}"].retractions for i in range(3))
    assert outputs["restored"].restored_tokens > 0
    assert_as_the_reference(chains, folder)


def test_logits_of_a_layer_with_experts_and_block_scales(chains):  # noqa: F811
    fp8, restored = block_fp8_with_mtp("qwen3_5_moe")
    serve(options(fp8, simulate_accept_length=2.3), [[Generate("one", prompt(58), 14)]])
    assert_as_the_reference(chains, restored)


@pytest.mark.usefixtures("untimed")
def test_drafts_change_no_result():
    def answers(**flags):
        requests = [replace(each, max_new_tokens=36) for each in varied_requests()]
        return serve(options(folder, **flags), [requests]).outputs

    folder = with_mtp(small_checkpoint("qwen3_5_text", vocab_size=16))
    drafted, plain = answers(speculative_fixed_length=True), answers(speculative_algorithm="NONE")
    for name, expected in plain.items():
        assert (drafted[name].tokens, drafted[name].finish) == (expected.tokens, expected.finish)
        found, wanted = ([each.logprob for each in of.logprobs] for of in (drafted[name], expected))
        assert found == pytest.approx(wanted, abs=1e-3)
        assert not any(expected.accepted_drafts[1:])
    assert all(any(drafted[name].accepted_drafts[1:]) for name in "134")


def test_random_weights_have_the_layer_if_the_config_has():
    flags = {"load_format": "dummy", "simulate_accept_length": 2.5, "context_length": 128}
    flags |= {"json_model_override_args": {"mtp_num_hidden_layers": 1}, "max_running_requests": 1}
    link = serve(options(small_checkpoint("qwen3_5"), **flags), [[Generate("one", [5, 6], 26)]])
    assert sum(link.outputs["one"].accepted_drafts) == pytest.approx(10, abs=1)
    assert link.info.details["speculative_algorithm"] == "EAGLE"


def choose(folder, flags="", where=EAGER):
    """The algorithm, the positions of a step, and the draft model."""
    given = parse_flags(["--model-path", str(folder), *flags.split()]).options
    chosen, draft = drafter_choice.choose_drafter(given, read_spec(folder), where)
    return chosen.speculative_algorithm, chosen.speculative_num_draft_tokens, draft


@pytest.mark.parametrize(
    ("flags", "algorithm", "positions"),
    [
        ("", "EAGLE", 4),
        ("--speculative-num-draft-tokens 2", "EAGLE", 2),
        ("--speculative-num-draft-tokens 1", None, 1),
        ("--speculative-algo NEXTN --speculative-num-steps 2", "EAGLE", 3),
        ("--speculative-algorithm EAGLE", "EAGLE", 4),
        ("--speculative-algorithm EAGLE --speculative-draft-model-path {}", "EAGLE", 4),
        ("--speculative-algorithm NGRAM", "NGRAM", None),
        ("--speculative-algorithm none", None, None),
    ],
)
def test_the_flags_choose_the_drafter(flags, algorithm, positions):
    folder = with_mtp(small_checkpoint("qwen3_5"))
    *chosen, draft = choose(folder, flags.format(folder))
    assert chosen == [algorithm, positions]
    assert (draft is not None) == (algorithm == "EAGLE")


@pytest.mark.parametrize("family", ["qwen3_5", "llama"])
def test_without_the_tensors_there_are_no_drafts_and_asking_is_refused(family):
    folder = small_checkpoint(family)
    config = '--json-model-override-args={"mtp_num_hidden_layers":1}'
    assert choose(folder, config) == (None, None, None)
    flags = f"--model {folder} --device cpu --speculative-algorithm NEXTN {config}"
    with pytest.raises(StartupError, match="has no MTP layer"):
        prepare(parse_flags(flags.split()))


def assert_refused_or_left_out(folder, cause, caplog, where=EAGER):
    with pytest.raises(StartupError, match=cause):
        choose(folder, "--speculative-algorithm NEXTN", where)
    assert choose(folder, where=where) == (None, None, None)
    assert "the MTP layer cannot be used" in caplog.text and cause in caplog.text


def changed(folder, copy, change):
    shutil.copytree(folder, copy)
    save_file(change(load_file(folder / "model.safetensors")), copy / "model.safetensors")
    return copy


@pytest.mark.parametrize(
    ("name", "cause"), [("mtp.fc.weight", "has the shape"), ("mtp.other", "is not part of")]
)
def test_a_damaged_layer_is_named(name, cause, tmp_path, caplog):
    whole = with_mtp(small_checkpoint("qwen3_5"))
    folder = changed(whole, tmp_path / "model", lambda tensors: tensors | {name: torch.ones(3)})
    assert_refused_or_left_out(folder, cause, caplog)


def test_a_layer_that_the_megakernel_cannot_run_is_named(monkeypatch, caplog):
    monkeypatch.setattr(placement, "why_unsupported", lambda *_, **__: "it is too wide")
    folder, where = with_mtp(small_checkpoint("qwen3_5")), replace(EAGER, backend="megakernel")
    assert_refused_or_left_out(folder, "since it is too wide", caplog, where)


def test_an_fp8_checkpoint_may_leave_the_layer_unquantised(tmp_path):
    fp8, restored = block_fp8_with_mtp("qwen3_5_moe")
    plain = {k: v for k, v in load_file(restored / "model.safetensors").items() if "mtp" in k}
    folder = changed(
        fp8, tmp_path / "model", lambda old: {k: old[k] for k in old if "mtp" not in k} | plain
    )
    assert [len(choose(each)[2].layers[0].formats) for each in (fp8, folder)] == [6, 0]
