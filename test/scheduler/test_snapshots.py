"""What a later request finds cached, with recurrent layers. Each answer must equal a cold run."""

import pytest

from support.toy_scheduler import Bench, random_tokens, text

OPENING = [7, 7, 7]
"""The end of a prompt, which the template leaves out once the thinking is dropped."""


def hybrid(slots=16, full=400, **options):
    return Bench(full=full, slots=slots, **options)


def edge(tokens):
    return tokens // 64 * 64


@pytest.mark.parametrize(("length", "cached"), [(63, 0), (64, 0), (65, 64), (512, 448), (513, 512)])
def test_a_prompt_that_comes_again_is_warm(length, cached):
    bench, prompt = hybrid(), random_tokens(length, seed=0)
    assert [bench.generate(prompt).cached_tokens for _ in range(2)] == [0, cached]
    assert bench.forward.prefilled[-1] == [(cached, length)]


@pytest.mark.parametrize("positions", [1, 8])
@pytest.mark.parametrize("answer", [1, 28, 29, 30, 200])
def test_a_turn_goes_on_from_the_last_edge_of_the_answer(answer, positions):
    bench, prompt = hybrid(positions=positions), random_tokens(100, seed=0)
    whole = prompt + bench.generate(prompt, answer, logit_bias={0: 9.0}).tokens
    assert bench.generate([*whole, 1, 2, 3]).cached_tokens == edge(len(whole) - 1)


@pytest.mark.parametrize("length", [640, 642, 660])
def test_a_turn_that_leaves_out_the_reasoning_is_warm(length):
    bench, prompt = hybrid(), random_tokens(length - 3, seed=0)
    bench.generate(prompt + OPENING, max_new_tokens=500)
    assert bench.generate(prompt + [0] * 50).cached_tokens == edge(length - 3)


@pytest.mark.parametrize("answer", [5, 100])
def test_a_new_message_finds_the_previous_one_behind_many_tool_calls(answer):
    bench, chat = hybrid(slots=8), random_tokens(300, seed=0)
    for message in range(3):
        asked, expected = chat, None
        for call in range(12):
            reply = bench.generate(chat + OPENING, answer)
            assert expected in (None, reply.cached_tokens)
            chat = chat + OPENING + reply.tokens
            expected = edge(len(chat) - 1)
            chat = chat + random_tokens(90, seed=100 * message + call)
        chat = [*asked, 0, *random_tokens(400, seed=50 + message)]
        assert bench.generate(chat + OPENING, answer).cached_tokens == edge(len(asked) - 13)


def test_an_edit_falls_back_to_the_system_prompt_and_is_then_warm():
    bench, chat = hybrid(), random_tokens(1000, seed=0)
    bench.generate(chat, system_tokens=200)
    hits = [bench.generate(chat[:600] + random_tokens(200, seed)).cached_tokens for seed in (1, 2)]
    assert hits == [192, 576]


def test_a_busy_conversation_evicts_neither_a_waiting_one_nor_the_system_prompt():
    bench, system = hybrid(slots=9), random_tokens(650, seed=0)
    waiting, busy = system + random_tokens(300, seed=1), system
    bench.generate(waiting, system_tokens=650)
    for turn in range(2, 25):
        cached = edge(len(busy))
        busy = busy + random_tokens(150, seed=turn)
        assert bench.generate(busy, system_tokens=650).cached_tokens == cached
    assert bench.generate([*waiting, 1, 2, 3]).cached_tokens == edge(950)
    assert bench.generate(system + random_tokens(99, seed=99)).cached_tokens == 640


def test_conversations_that_arrive_together_prefill_their_system_prompt_once():
    bench, system = hybrid(chunk=100), random_tokens(650, seed=0)
    long = bench.submit(system + random_tokens(3000, seed=1), system_tokens=650)
    bench.scheduler.step()
    assert bench.generate(system + [1] * 100, system_tokens=650).cached_tokens == 640
    assert bench.answers[long].finish is None
    bench.drain()
    bench.check(long)


def test_samples_of_one_prompt_prefill_it_once_and_then_go_their_own_ways():
    bench, prompt = hybrid(), random_tokens(900, seed=0)
    names = [bench.submit(prompt, 80, temperature=1.0, seed=seed) for seed in range(3)]
    bench.drain()
    assert [bench.check(name).cached_tokens for name in names] == [0, 896, 896]
    assert len({tuple(bench.answers[name].tokens) for name in names}) == 3


def test_an_aborted_prefill_keeps_what_it_computed():
    bench, prompt = hybrid(chunk=300), random_tokens(2000, seed=0)
    name = bench.submit(prompt)
    bench.run_until(lambda: len(bench.forward.prefilled) == 3)
    bench.scheduler.abort(name)
    assert bench.generate(prompt).cached_tokens == 3 * 256


def test_a_retracted_request_goes_on_from_its_last_edge():
    bench = hybrid()
    name = bench.submit(random_tokens(100, seed=0), 300)
    bench.run_until(lambda: len(bench.answers[name].tokens) == 200)
    bench.scheduler.pause(retract=True)
    bench.scheduler.unpause()
    bench.drain()
    assert bench.check(name).retractions == 1
    assert bench.forward.prefilled[-1] == [(256, 300)]


@pytest.mark.parametrize("run_ahead", range(6))
def test_a_state_that_ran_past_a_stop_is_never_served(run_ahead):
    prompt = random_tokens(100, seed=0)
    answer = hybrid().generate(prompt, 40).tokens
    bench = hybrid(run_ahead=run_ahead)
    stopped = bench.generate(prompt, 200, stop_strings=(text(answer[23:27]),)).tokens
    assert bench.generate(prompt + stopped + [1] * 50).cached_tokens == 64


def test_more_conversations_than_slots_come_back_from_the_host():
    bench = hybrid(slots=4, host=(400, 40))
    chats = [random_tokens(400, seed) for seed in range(6)]
    for turn in range(3):
        for index, chat in enumerate(chats):
            answer = bench.generate(chat + [1] * 30, 70)
            assert answer.cached_tokens == (edge(len(chat) - 1) if turn else 0)
            assert answer.restored_tokens == answer.cached_tokens
            chats[index] = chat + [1] * 30 + answer.tokens
            bench.drain()


def test_namespaces_share_no_snapshot_and_a_flush_leaves_none():
    bench, prompt = hybrid(), random_tokens(200, seed=0)
    hits = [bench.generate(prompt, cache_namespace=n).cached_tokens for n in (None, "a", "b", "a")]
    assert hits == [0, 0, 0, 192]
    assert bench.scheduler.flush_cache() is None
    assert bench.cache.snapshots.unused() == 16
