"""Random traffic through tiny pools: every answer equals a cold run, and no page is lost."""

import random

import pytest

from mk_frontend.messages import Aborted, Failed, ReachedLength, Rejected, Stopped
from mk_runtime.cache.groups import cache_groups
from support.toy_scheduler import POISON, VOCABULARY, Bench, text, toy_spec


class Traffic:
    def __init__(self, seed, positions=1, host=False, recurrent=False):
        self.random = pick = random.Random(seed)
        window = pick.choice([None, 1, 64, 65, 100, 100, 150, 260])
        least_pages = cache_groups(toy_spec(window), None)[-1].least_pages if window else 0
        self.bench = Bench(
            full=pick.choice([7, 10, 13, 16, 16 if host else 40]),
            sliding=max(1, least_pages + pick.choice([-1, 0, 0, 1, 3, 8, 40])),
            window=window,
            chunk=pick.choice([17, 64, 150, 1000]),
            rows=pick.choice([1, 3, 8, 8]),
            reuse=pick.random() < 0.9 or host,
            run_ahead=seed if seed % 3 else None,
            positions=positions,
            host=host and pick.choice([(40, 12), (200, 30), (200, 200)]),
            slots=recurrent and pick.choice([2, 3, 6, 12, 40]),
        )
        if host:
            self.bench.host_pools.seconds = lambda: pick.choice([0, 0.005, 0.03, 0.3])
        self.aborted = set()

    def act(self):
        bench, roll = self.bench, self.random.random()
        if roll < 0.3:
            bench.submit(**self.new_request())
        elif roll < 0.35 and bench.params:
            name = self.random.choice(list(bench.params)[-6:])
            self.aborted.add(name)
            bench.scheduler.abort(name)
        elif roll < 0.37:
            is_open = any(not bench.answers[name].finish for name in bench.params)
            assert (bench.scheduler.flush_cache() is None) != is_open
        elif roll < 0.40:
            self.crowd_the_pools()
        else:
            for _ in range(self.random.choice([1, 1, 3, 10, 80])):
                bench.scheduler.step()
        bench.check_pages()

    def crowd_the_pools(self):
        """Short prompts are admitted together, and their long answers then force preemption."""
        for _ in range(3):
            prompt = self.tokens(self.random.choice([1, 1, 50]))
            self.bench.submit(prompt, self.random.choice([300, 450]))

    def new_request(self):
        pick = self.random
        if self.bench.params and pick.random() < 0.15:
            again = pick.choice(list(self.bench.params.values()))
            return {name: value for name, value in vars(again).items() if name != "id"}
        prompt = self.earlier_text() + self.tokens(pick.choice([0, 1, 30, 64, 200])) or [0]
        request = {
            "prompt": prompt,
            "max_new_tokens": pick.choice([0, 1, 5, 70, 150, 260]),
            "stream": pick.random() < 0.7,
        }
        if pick.random() < 0.05:
            prompt.insert(pick.randrange(len(prompt) + 1), POISON)
        elif pick.random() < 0.2 and POISON not in prompt:
            request["prompt_logprobs_from"] = pick.randint(1, len(prompt))
        if pick.random() < 0.1:
            request |= {"temperature": 1.0, "seed": pick.getrandbits(64)}
        if pick.random() < 0.2:
            request["stop_strings"] = (text(self.tokens(2)), text(self.tokens(3)))
        if pick.random() < 0.1:
            request["stop_tokens"] = frozenset(self.tokens(1))
        if pick.random() < 0.1:
            request["cache_namespace"] = "other"
        if pick.random() < 0.4:
            request["system_tokens"] = pick.randint(0, len(prompt))
        return request

    def earlier_text(self):
        """A next turn, one without the last answer, a fork, or nothing."""
        if not self.bench.params:
            return []
        name = self.random.choice(list(self.bench.params))
        prompt = self.bench.params[name].prompt
        whole = prompt + self.bench.answers[name].tokens
        cut = self.random.randrange(len(whole))
        return self.random.choice([whole, prompt, whole[:cut], whole[: cut // 64 * 64], []])

    def tokens(self, count):
        return self.random.choices(range(VOCABULARY), k=count)

    def check_answers(self):
        bench = self.bench
        for name, params in bench.params.items():
            finish = bench.answers[name].finish
            if len(params.prompt) + bool(params.max_new_tokens) > bench.scheduler.max_context:
                assert isinstance(finish, Rejected)
            elif POISON in params.prompt:
                assert isinstance(finish, (Failed, Aborted) if name in self.aborted else Failed)
            elif finish == Aborted():
                assert name in self.aborted
                bench.check(name, complete=False)
            else:
                assert isinstance(finish, Stopped | ReachedLength)
                bench.check(name)


class SwappedTraffic(Traffic):
    """More conversations than the device holds. Aborts, pauses and flushes come in mid-copy."""

    def __init__(self, seed, recurrent=False):
        super().__init__(seed, host=True, recurrent=recurrent)
        self.turns = [None] * 5

    def next_prompt(self, last):
        """With or without the last answer, or with an edit, until the context is full."""
        bench, pick = self.bench, self.random
        prompt = bench.params[last].prompt if last else []
        prompt = pick.choice([prompt, prompt[:-20], prompt + bench.answers[last].tokens])
        if not 0 < len(prompt) < bench.scheduler.max_context - 30:
            prompt = self.tokens(bench.scheduler.max_context * 6 // 10)
        return prompt + self.tokens(pick.choice([1, 25]))

    def act(self):
        bench, pick = self.bench, self.random
        if pick.random() < 0.06:
            self.crowd_the_pools() if pick.random() < 0.2 else bench.submit(**self.new_request())
        agent = pick.randrange(len(self.turns))
        name = bench.submit(self.next_prompt(self.turns[agent]), pick.choice([1, 3, 20]))
        self.turns[agent] = name
        if pick.random() < 0.7:
            bench.run_until(lambda: bench.answers[name].outputs or self.is_restoring(name))
        if (roll := pick.random()) < 0.2:
            self.aborted.add(name)
            bench.scheduler.abort(name)
        elif roll < 0.4:
            bench.scheduler.pause(retract=(retract := roll < 0.3))
            bench.check_pages()
            if retract and pick.random() < 0.2:
                assert bench.scheduler.flush_cache() is None
                assert bench.host.cache.unused() == bench.host.cache.capacity
            bench.scheduler.unpause()
        bench.check_pages()

    def is_restoring(self, name):
        return any(each.params.id == name for each in self.bench.scheduler._admission.restoring)


class RepetitiveTraffic(Traffic):
    """Answers keep to a few tokens, so that many drafts are made, and some of them are right."""

    def new_request(self):
        request = super().new_request()
        request["logit_bias"] = {0: 9.0, 1: 6.0}
        request["frequency_penalty"] = self.random.choice([0, 0.02])
        return request | {"min_new_tokens": 20, "suppressed_tokens": frozenset({1})}


@pytest.mark.parametrize("seed", range(6))
def test_drafts_change_no_answer_and_leave_no_kv_in_the_cache(seed):
    traffic = RepetitiveTraffic(seed, positions=[8, 3][seed % 2])
    for _ in range(50):
        traffic.act()
    traffic.bench.drain()
    traffic.check_answers()
    assert traffic.bench.scheduler.stats().accept_length > 1


@pytest.mark.parametrize("seed", range(24))
def test_random_traffic(seed):
    traffic = Traffic(seed)
    for _ in range(50):
        traffic.act()
    traffic.bench.drain()
    traffic.check_answers()


@pytest.mark.parametrize("seed", range(16))
def test_random_traffic_through_the_host_tier(seed):
    traffic = SwappedTraffic(seed)
    for _ in range(50):
        traffic.act()
    traffic.bench.drain()
    traffic.check_answers()
    assert traffic.bench.host_pools.pages_copied["to device"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", ["plain", "drafts", "host tier"])
def test_recurrent_states_survive_random_traffic(kind, seed):
    traffic = {
        "plain": lambda: Traffic(seed, recurrent=True),
        "drafts": lambda: RepetitiveTraffic(seed, positions=[8, 3][seed % 2], recurrent=True),
        "host tier": lambda: SwappedTraffic(seed, recurrent=True),
    }[kind]()
    for _ in range(40):
        traffic.act()
    traffic.bench.drain()
    traffic.check_answers()
