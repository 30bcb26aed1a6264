"""The decode thread against a fake device."""

import ctypes
import math
import platform
import subprocess
import threading
from array import array
from collections import Counter
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np
import pytest

from decode.driving import as_mask, check_random_schedule, collect, decode, expected_tokens, row
from mk_frontend import messages
from mk_runtime.decode import _service
from mk_runtime.decode.device import DeviceLimits
from mk_runtime.decode.threaded import ThreadedDecoder
from mk_runtime.errors import DeviceFault
from mk_runtime.jit import SOURCES
from mk_runtime.sampling.params import Penalties, Sampled
from mk_runtime.sizes import MAX_POSITIONS, PAGE_TOKENS

HERE = Path(__file__).parent
COMPILE = ["c++", "-std=c++20", "-pthread", f"-I{SOURCES}"]
VOCABULARY, POOL_PAGES, TABLE_PAGES = 97, 1000, 4096
CONTEXT = TABLE_PAGES * PAGE_TOKENS


def next_token(token, position, full_page, sliding_page):
    return (31 * token + 7 * position + 3 * full_page + 5 * sliding_page) % VOCABULARY


class FakeDevice:
    def __init__(self, library, seed=0, failing_step=-1, sliding=True, positions=1, model=False):
        self.library = library
        self.address = library.open_fake(seed, failing_step, sliding)
        pages = [POOL_PAGES] * (1 + sliding)
        self.limits = DeviceLimits(8, VOCABULARY, TABLE_PAGES, pages, positions, model)
        self.closed = 0

    def current_stream(self):
        return 0

    def ask(self, question):
        return getattr(self.library, question)(ctypes.c_void_p(self.address))

    def close(self):
        self.closed += 1
        self.ask("close_fake")


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    path = tmp_path_factory.mktemp("fake") / "fake.so"
    subprocess.run([*COMPILE, "-shared", "-fPIC", HERE / "fake_device.cpp", "-o", path], check=True)
    library = ctypes.CDLL(path)
    library.open_fake.restype = ctypes.c_void_p

    def start(**options):
        device = FakeDevice(library, **options)
        return ThreadedDecoder(device), device

    return start


def tokens(samples):
    return [sampled.token for sampled in samples]


def test_constants_match_the_interface_and_the_request_gate():
    assert _service.PAGE_TOKENS == PAGE_TOKENS
    assert _service.MAX_POSITIONS == MAX_POSITIONS
    assert _service.MAX_STOP_TOKENS == messages.MAX_STOP_TOKENS
    assert _service.MAX_TOP_LOGPROBS == messages.MAX_TOP_LOGPROBS
    assert _service.MAX_SCORED_TOKENS == messages.MAX_SCORED_TOKENS


@pytest.mark.parametrize("seed", range(10))
def test_random_schedules_lose_and_repeat_no_token(start, seed):
    decoder, device = start(seed=seed, positions=[1, 8][seed % 2])
    check_random_schedule(decoder, next_token, Random(seed), VOCABULARY, POOL_PAGES)
    assert device.ask("idle")


@pytest.mark.parametrize(
    "history", [None, array("q", [1]), array("q", [1, 2]), array("q", [97, 1]), array("i", [1, 1])]
)
def test_a_device_that_drafts_gets_only_a_sound_history(start, history):
    decoder, _ = start(positions=2)
    with pytest.raises(ValueError, match="history"):
        decoder.resume([replace(row(token=1, position=1), history=history)])


def test_logprobs_reach_the_rows_that_ask(start):
    decoder, _ = start()
    token = next_token(1, 4, 1, 1)
    assert decode(decoder, [row(position=4), row(position=4, top_logprobs=2)]) == [
        [Sampled(token, -5.0)],
        [Sampled(token, -5.0, ((token, 0.0), (token + 1, -1.0)))],
    ]


def test_each_step_is_queued_before_the_last_is_read(start):
    decoder, device = start()
    decode(decoder, [row(remaining=100)])
    assert (device.ask("steps_run"), device.ask("steps_queued_ahead")) == (100, 99)


def test_counts_and_biases_reach_the_device_and_scores_come_back(start):
    decoder, _ = start()
    penalties = Penalties(0.5, bias={3: 8.0, 4: -1.0}, counts=Counter({3: 2, 5: 3}))
    rows = [row(), row(penalties=penalties, scored_tokens=(5, 4, 3, 6))]
    assert [each.scores for (each,) in decode(decoder, rows)] == [(), (-1.5, -1.0, 7.0, 0.0)]


def only(token):
    return as_mask(np.arange(VOCABULARY) == token)


def test_a_masked_row_s_forward_pass_is_queued_before_its_mask_is_known(start):
    decoder, device = start()
    decoder.resume([row(remaining=VOCABULARY, masked=True)])
    for token in range(VOCABULARY):
        decoder.allow(0, only(token))
        assert [sampled.token for _, sampled in collect(decoder, 1)] == [token]
    decoder.park()
    assert device.ask("steps_queued_ahead") == VOCABULARY - 1


def test_the_batch_waits_for_a_mask_but_park_does_not(start):
    decoder, device = start()
    decoder.resume([row(remaining=9, masked=True), row(remaining=9)])
    decoder.allow(0, None)
    assert [s.token for _, s in collect(decoder, 2)] == [next_token(1, 0, 1, 1)] * 2
    assert decoder.poll(0.02) == []
    assert [index for index, _ in decoder.park()] == [1]
    assert device.ask("idle")


@pytest.mark.parametrize("model", [False, True])
def test_with_a_draft_model_a_masked_row_gets_a_mask_for_each_token_of_a_draft(start, model):
    decoder, _ = start(positions=4, model=model)
    decoder.resume([replace(row(remaining=VOCABULARY, masked=True), history=array("q", [1]))])
    decoder.limit_draft(0, 3)
    drawn = []
    for token in range(VOCABULARY):
        decoder.allow(0, only(token))
        drawn += [sampled for _, sampled in collect(decoder, 1)]
    assert tokens(drawn) == list(range(VOCABULARY))
    assert max(sampled.draft_index for sampled in drawn) == (3 if model else 0)


@pytest.mark.parametrize("masks", range(1, 9))
def test_a_draft_model_catches_up_with_no_token_that_lacked_its_mask(start, masks):
    decoder, device = start(positions=4, model=True, seed=masks)
    decoder.resume([replace(row(remaining=60, masked=True), history=array("q", [1]))])
    decoder.limit_draft(0, 3)
    for _ in range(masks):
        decoder.allow(0, None)
        [(_, last)] = collect(decoder, 1)
    assert decoder.poll(0.02) + decoder.park() == []
    is_mid_step = last.draft_token == last.token
    assert device.ask("first_row_kept") == (last.draft_index + 1 if is_mid_step else 0)


def test_a_bad_mask_changes_nothing(start):
    decoder, _ = start()
    decoder.resume([row(masked=True), row(masked=True), row()])
    decoder.allow(1, only(7))
    for index, mask, cause in [
        (2, None, "not a masked row"),
        (3, None, "not a masked row"),
        (1, None, "already"),
        (0, only(1)[1:], "size"),
        (0, only(1)[:0], "contiguous"),
        (0, only(1)[::-1], "contiguous"),
        (0, only(1).astype(np.int64), "32-bit"),
    ]:
        with pytest.raises(ValueError, match=cause):
            decoder.allow(index, mask)
    decoder.allow(0, only(96))
    assert [sampled.token for _, sampled in collect(decoder, 3)][:2] == [96, 7]


def test_the_launch_narrows_as_trailing_rows_end(start):
    decoder, device = start()
    stops_at_once = row(remaining=50, stop_tokens=[next_token(1, 0, 1, 1)])
    decode(decoder, [row(remaining=10), row(remaining=4), stops_at_once], count=15)
    assert device.ask("columns_run") == 2 * 3 + 2 * 2 + 6 * 1


def test_the_batch_waits_until_both_pools_have_the_page(start):
    decoder, _ = start()
    decoder.resume([row(position=60, remaining=10, pages=[[5], [6]]), row(remaining=10)])
    emitted = collect(decoder, 8)
    decoder.grant(0, [[7], []])
    assert (len(emitted), decoder.poll(0.02)) == (8, [])
    decoder.grant(0, [(), (8,)])
    emitted += collect(decoder, 12)
    whole = row(position=60, remaining=10, pages=[[5, 7], [6, 8]])
    assert [s.token for index, s in emitted if index == 0] == expected_tokens(whole, next_token)


def test_a_pool_without_layers_needs_no_pages(start):
    decoder, _ = start(sliding=False)
    only = row(remaining=100, pages=[[3, 4], []])
    assert tokens(*decode(decoder, [only])) == expected_tokens(only, next_token)


def test_a_row_runs_to_the_last_position_and_spare_pages_are_dropped(start):
    decoder, _ = start()
    pages = [2] * (TABLE_PAGES + 3)
    last = row(position=CONTEXT - 5, remaining=5, pages=[pages, pages])
    assert tokens(*decode(decoder, [last])) == expected_tokens(last, next_token)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([row(token=VOCABULARY)], "vocabulary"),
        ([row(token=-1)], "vocabulary"),
        ([row(token=2**32 + 1)], "vocabulary"),
        ([row(position=-1)], "position"),
        ([row(remaining=0)], "remaining"),
        ([row(position=CONTEXT - 1, remaining=2)], "context"),
        ([replace(row(), remaining=2**64 + 1)], "context"),
        ([row(temperature=-1)], "temperature"),
        ([row(temperature=math.inf)], "temperature"),
        ([row(top_p=math.nan)], "top_p"),
        ([row(min_p=1.5)], "min_p"),
        ([row(top_k=-1)], "top_k"),
        ([row(top_logprobs=33)], "top_logprobs"),
        ([row(stop_tokens=range(65))], "stop tokens"),
        ([row(scored_tokens=(1,) * 257)], "scored tokens"),
        ([row(scored_tokens=(VOCABULARY,))], "vocabulary"),
        ([row(penalties=Penalties(suppressed_tokens=frozenset(range(65))))], "suppressed tokens"),
        ([row(penalties=Penalties(suppressed_tokens=frozenset([-1])))], "vocabulary"),
        ([row(penalties=Penalties(bias={VOCABULARY: 1}))], "vocabulary"),
        ([row(penalties=Penalties(1, counts=Counter([-1])))], "vocabulary"),
        ([row(penalties=Penalties(bias={1: math.nan}))], "bias"),
        ([row(penalties=Penalties(repetition_penalty=0))], "penalty"),
        ([row(), row(pages=[[1], [POOL_PAGES]])], "Row 1 has a page"),
        ([row(pages=[[-1], [1]])], "page"),
        ([row()] * 9, "widest"),
        ([replace(row(position=1), uses_draft_model=True)], "draft model"),
    ],
)
def test_a_bad_batch_is_refused_before_the_device_sees_it(start, rows, cause):
    decoder, device = start()
    with pytest.raises(ValueError, match=cause):
        decoder.resume(rows)
    assert len(*decode(decoder, [row(remaining=3, top_k=2**40, seed=-1)])) == 3
    assert device.ask("steps_run") == 3


def test_a_bad_grant_changes_nothing(start):
    decoder, _ = start()
    decoder.resume([row(pages=[[], []])])
    with pytest.raises(ValueError, match="not in the batch"):
        decoder.grant(1, [[1], [1]])
    with pytest.raises(ValueError, match="outside its pool"):
        decoder.grant(0, [[9], [POOL_PAGES]])
    decoder.grant(0, [[2], [3]])
    assert collect(decoder, 1)[0][1].token == next_token(1, 0, 2, 3)


def test_resume_needs_a_parked_and_open_decoder(start):
    decoder, _ = start()
    assert decoder.park() == []
    decoder.resume([row()])
    with pytest.raises(RuntimeError, match="parked"):
        decoder.resume([row()])
    decoder.close()
    with pytest.raises(RuntimeError, match="closed"):
        decoder.resume([row()])


def test_a_fault_follows_the_good_tokens_and_is_final(start):
    decoder, _ = start(failing_step=5)
    decoder.resume([row(remaining=50)])
    assert len(collect(decoder, 5)) == 5
    for call in (lambda: decoder.poll(math.inf), decoder.park, lambda: decoder.resume([row()])):
        with pytest.raises(DeviceFault, match="the planted fault"):
            call()


def test_poll_releases_the_gil(start):
    decoder, _ = start()
    decoder.resume([row(pages=[[], []])])
    threading.Timer(0.05, decoder.grant, (0, [[1], [1]])).start()
    assert len(decoder.poll(30)) == 1


def test_a_running_decoder_closes_its_device_once_even_if_dropped(start):
    closed, first = start()
    dropped, second = start()
    closed.resume([row(remaining=CONTEXT)])
    dropped.resume([row(remaining=CONTEXT)])
    closed.close()
    closed.close()
    del closed, dropped
    assert (first.closed, second.closed) == (1, 1)


@pytest.mark.slow
def test_the_hand_over_has_no_data_race(tmp_path):
    program = tmp_path / "stress"
    sources = [SOURCES / "service" / name for name in ("batch.cpp", "decode_thread.cpp")]
    sanitized = [*COMPILE, "-g1", "-fsanitize=thread,undefined", "-fno-sanitize-recover"]
    subprocess.run([*sanitized, HERE / "handover_stress.cpp", *sources, "-o", program], check=True)
    # Older ThreadSanitizers cannot start under the address randomisation of newer kernels.
    fixed_addresses = ["setarch", platform.machine(), "-R"]
    if subprocess.run([*fixed_addresses, "true"], capture_output=True).returncode:
        fixed_addresses = []
    done = subprocess.run([*fixed_addresses, program], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(done.stdout) > 1000
