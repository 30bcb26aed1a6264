"""The kernel on sizes that divide unevenly: against the interpreter, the sanitizer and a fault."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from megakernel.small_steps import small_kernel
from mk_runtime.megakernel.tools.synthetic import place_drafts
from mk_runtime.megakernel.tools.timeline import Timeline
from mk_runtime.megakernel.verify.difference import first_difference
from mk_runtime.megakernel.verify.reference import ReferenceInterpreter
from support.kernel_builds import Build
from support.kernel_rig import SMALL, SMALL_SEQUENTIAL

pytestmark = [pytest.mark.gpu, pytest.mark.nvcc]


@pytest.fixture(scope="module", params=[Build(SMALL)], ids=["small"])
def kernel(request):
    request.param.finish()
    return small_kernel()


def run_alone(scenario, *wrapper, **variables):
    command = [*wrapper, sys.executable, "-m", "megakernel.small_steps", scenario]
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("columns", [1, 3, 32])
def test_every_buffer_matches_the_interpreter(kernel, columns):
    assert first_difference(kernel, columns) is None


@pytest.mark.parametrize("columns", [1, 32])
@pytest.mark.parametrize("build", [Build(SMALL_SEQUENTIAL)], ids=["sequential"])
def test_a_sequential_model_in_fp8_matches_the_interpreter(build, columns):
    build.finish()
    assert first_difference(small_kernel(build.config), columns) is None


def test_the_first_differing_task_is_found(kernel, monkeypatch):
    monkeypatch.setattr(ReferenceInterpreter, "combine", lambda self, task: None)
    found = first_difference(kernel, 1)
    assert "attended first differs" in found and "COMBINE" in found and "layer=0" in found


def test_expert_usage_counts_distinct_experts(kernel):
    kernel.state.expert_usage.zero_()
    kernel.launch(5)
    kernel.synchronize()
    distinct = sum(len(layer[:5].unique()) for layer in kernel.state.chosen_experts[1:])
    assert kernel.expert_usage() == {5: (4, distinct)}


def test_the_timeline_has_every_task_of_a_step_with_drafts(tmp_path):
    kernel = small_kernel(max_columns=2, max_positions=2, timeline=True)
    place_drafts(kernel.state, [2])
    timeline = Timeline.record(kernel, rows=1, positions=2)
    assert timeline.schedule.columns == 2 and kernel.logits[1].any()
    timeline.write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert len(spans) > 3 * len(timeline.schedule.placed)
    assert all(-1 < span["ts"] <= span["ts"] + span["dur"] < 1e6 for span in spans)
    assert "gate_up" in timeline.table()


def test_a_wrong_count_is_reported():
    done = run_alone("wrong_count")
    assert len(done.stdout.splitlines()) == 2, done.stderr
    expected, reported = done.stdout.splitlines()
    assert reported == expected


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_memcheck_is_clean():
    # Without PyTorch's allocator, each tensor has bounds of its own.
    sanitizer = ["compute-sanitizer", "--tool=memcheck", "--kernel-name=kns=decode_step"]
    done = run_alone("every_size", *sanitizer, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    assert "every size ran" in done.stdout, done.stdout + done.stderr
    assert "ERROR SUMMARY: 0 errors" in done.stdout
