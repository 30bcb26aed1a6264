"""Every schedule passes the checker, and the checker catches each kind of mistake."""

from dataclasses import replace

import pytest

from mk_runtime.megakernel.geometry import Geometry
from mk_runtime.megakernel.schedule import BATCH_SIZES, build_schedule
from mk_runtime.megakernel.tasks import NO_COUNTER, Op, Wait
from mk_runtime.megakernel.verify.checker import check_schedule
from mk_runtime.megakernel.verify.order import ScheduleError
from mk_runtime.models.config import spec_from_config
from mk_runtime.models.drafts import qwen_mtp
from mk_runtime.models.drafts.config import draft_spec_from_config
from support.kernel_rig import FIVE_LAYERS, NORTH, OTHERS, SMALL, SMALL_HYBRID, SMALL_HYBRID_FP8
from support.paged import real_config

H100_SXM, H100_PCIE = 132, 114


def check_every_batch_size(geometry):
    """Most sizes have the same tasks, and those are checked once. Returns the operations."""
    schedules = {build_schedule(geometry, columns).placed: columns for columns in BATCH_SIZES}
    for columns in schedules.values():
        check_schedule(build_schedule(geometry, columns), geometry)
    return {task.op for placed in schedules for _, task in placed}


@pytest.mark.parametrize(
    ("config", "sms"),
    [(NORTH, H100_SXM), (FIVE_LAYERS, H100_PCIE), (SMALL, H100_SXM), (SMALL, 11)],
    ids=["north", "pcie", "small", "few-sms"],
)
def test_schedules_are_sound(config, sms):
    operations = check_every_batch_size(Geometry(spec_from_config(config), sms))
    of_other_models = {Op.PREFETCH, Op.JOIN, Op.DELTA_NET, Op.SHARED_GATE_UP, Op.SHARED_DOWN}
    assert operations == set(Op) - {Op.END, Op.IDLE} - of_other_models


@pytest.mark.parametrize("sms", [H100_SXM, H100_PCIE])
@pytest.mark.parametrize("model", OTHERS)
def test_the_other_families_schedules_are_sound(model, sms):
    check_every_batch_size(Geometry(spec_from_config(OTHERS[model]), sms))


@pytest.mark.parametrize("sms", [H100_SXM, H100_PCIE])
def test_a_draft_models_schedules_are_sound(sms):
    spec = draft_spec_from_config(real_config("north-mini-code-eagle"), spec_from_config(NORTH))
    assert Op.JOIN in check_every_batch_size(Geometry(spec, sms, is_drafter=True))


@pytest.mark.parametrize("model", ["qwen3.8-27b-fp8", "qwen3.6-35b-a3b-fp8"])
def test_an_mtp_layers_schedules_are_sound(model):
    spec = qwen_mtp.describe(spec_from_config(OTHERS[model]))
    assert Op.JOIN in check_every_batch_size(Geometry(spec, H100_SXM, is_drafter=True))


@pytest.mark.parametrize(
    ("config", "op", "buffer"),
    [
        (SMALL_HYBRID, Op.DELTA_NET, "qkv"),
        (SMALL_HYBRID, Op.COMBINE, "partials"),
        (SMALL_HYBRID, Op.ATTENTION_OUT, "attended"),
        (SMALL_HYBRID_FP8, Op.SHARED_DOWN, "shared activations"),
    ],
)
def test_a_missing_wait_in_a_hybrid_is_caught(config, op, buffer):
    geometry = Geometry(spec_from_config(config), 7)
    sound = build_schedule(geometry, 1)
    check_schedule(sound, geometry)
    placed = [(sm, t._replace(input=Wait()) if t.op == op else t) for sm, t in sound.placed]
    with pytest.raises(ScheduleError, match=f"may read {buffer}"):
        check_schedule(replace(sound, placed=tuple(placed)), geometry)


def test_a_sequential_mlp_that_starts_before_attention_ends_is_caught():
    geometry = Geometry(spec_from_config(OTHERS["smollm2"]), 24)
    sound = build_schedule(geometry, 1)
    early = next(task.input for _, task in sound.placed if task.op == Op.QKV)
    placed = [(sm, t._replace(input=early) if t.op == Op.GATE_UP else t) for sm, t in sound.placed]
    with pytest.raises(ScheduleError, match="normed"):
        check_schedule(replace(sound, placed=tuple(placed)), geometry)


GEOMETRY = Geometry(spec_from_config(SMALL), 24)
SOUND = build_schedule(GEOMETRY, 1)


def check_with(op, change):
    """Checks the sound schedule with the last `op` task of layer 1 changed."""
    placed = list(SOUND.placed)
    at = max(i for i, (_, task) in enumerate(placed) if task.op == op and task.layer <= 1)
    placed[at] = placed[at][0], change(placed[at][1])
    check_schedule(replace(SOUND, placed=tuple(placed)), GEOMETRY)


@pytest.mark.parametrize("extra", [-1, 1])
def test_a_wrong_count_is_caught(extra):
    def miscount(task):
        return task._replace(input=Wait(task.input.counter, task.input.arrivals + extra))

    with pytest.raises(ScheduleError, match="layer 1 gate and up is awaited at"):
        check_with(Op.DOWN, miscount)


def test_a_lost_signal_is_caught():
    with pytest.raises(ScheduleError, match="layer 1 combine is awaited at"):
        check_with(Op.COMBINE, lambda task: task._replace(signal=NO_COUNTER))


def test_a_cycle_is_caught():
    later = next(task.input for _, task in SOUND.placed if task.op == Op.HEAD)
    with pytest.raises(ScheduleError, match="waits forever"):
        check_with(Op.QKV, lambda task: task._replace(input=later))


@pytest.mark.parametrize("op", [Op.ATTENTION, Op.COMBINE, Op.ATTENTION_OUT, Op.DOWN])
def test_a_missing_wait_is_caught(op):
    with pytest.raises(ScheduleError, match="may read"):
        check_with(op, lambda task: task._replace(input=Wait()))


def test_routing_before_the_router_is_caught():
    placed = tuple(
        (sm, t._replace(input=Wait()) if t.op == Op.TOP_K else t) for sm, t in SOUND.placed
    )
    with pytest.raises(ScheduleError, match="may read router logits"):
        check_schedule(replace(SOUND, placed=placed), GEOMETRY)


def test_a_reader_that_nobody_waits_for_is_caught():
    reader = next(task for _, task in SOUND.placed if task.op == Op.QKV)
    stray = reader._replace(tiles=0, signal=NO_COUNTER)
    lonely = replace(SOUND, sms=SOUND.sms + 1, placed=(*SOUND.placed, (SOUND.sms, stray)))
    with pytest.raises(ScheduleError, match="normed"):
        check_schedule(lonely, GEOMETRY)


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        (Op.QKV, lambda task: task._replace(tiles=task.tiles - 1), "may read qkv"),
        (Op.QKV, lambda task: task._replace(first=task.first - 1), "write the same qkv"),
        (Op.HEAD, lambda task: task._replace(tiles=task.tiles - 1), "never written"),
        (Op.HEAD, lambda task: task._replace(tiles=task.tiles + 1), "past the end"),
        (Op.ATTENTION_OUT, lambda task: task._replace(first=0), "may read residual"),
    ],
)
def test_wrong_tiles_are_caught(op, change, message):
    with pytest.raises(ScheduleError, match=message):
        check_with(op, change)
