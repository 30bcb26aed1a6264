"""With a draft model, lengths follow from the cost of a whole cycle, and a poor model rests."""

import itertools

import pytest

from mk_runtime.sampling.params import NO_DRAFT, Sampled
from mk_runtime.speculative.lengths import LEAST_SPEED_UP, DraftStats
from mk_runtime.speculative.model_policy import FIRST_REST_TOKENS, CycleCosts, ModelPolicy

STEPS = {1: 2.0, 32: 33.0}
COSTS = CycleCosts(pass_seconds=0.3, column_share=0.4, key_seconds=1e-5, draft_key_seconds=6e-6)


@pytest.mark.parametrize("context", [100, 30_000, 500_000])
@pytest.mark.parametrize("accuracy", [0.2, 0.5, 0.7, 0.9])
def test_one_row_gets_the_length_with_the_most_tokens_a_second(accuracy, context):
    def rate(length):
        seconds = 2 + 0.4 * length + 0.3 * max(1, length) + context * (1e-5 + 6e-6 * length)
        tokens = sum(accuracy**place for place in range(length + 1))
        return tokens / seconds * (1 if length else LEAST_SPEED_UP)

    lengths = ModelPolicy(8, STEPS, COSTS).lengths([DraftStats(1.0, accuracy)], [context])
    assert lengths == [max(range(8), key=rate)]


def tokens_until_switched_off(policy, pattern, most=5000):
    record = DraftStats()
    for count, is_right in zip(range(1, most), itertools.cycle(pattern)):
        if policy.note(record, Sampled(1, 0.0, draft_token=is_right, by_model=True), 100):
            return count
    return None


def test_a_good_model_stays_on():
    assert tokens_until_switched_off(ModelPolicy(4, STEPS, COSTS), [1, 0]) is None
    assert tokens_until_switched_off(ModelPolicy(4, STEPS, COSTS, fixed=True), [0]) is None


def test_a_poor_model_rests_ever_longer_and_only_new_requests_try_it_again():
    policy, running = ModelPolicy(4, STEPS, COSTS), DraftStats()
    for rest in (FIRST_REST_TOKENS, 2 * FIRST_REST_TOKENS):
        assert tokens_until_switched_off(policy, [0] * 9 + [1]) == 64
        for _ in range(rest):
            assert not policy.uses_model(running) and not policy.uses_model(DraftStats())
            policy.note(running, Sampled(1, 0.0), 100)
        assert policy.uses_model(DraftStats()) and not policy.uses_model(running)


def test_the_token_after_a_whole_draft_does_not_count_as_unguessed():
    record = DraftStats(coverage=1.0)
    record.note(Sampled(1, 0.0, draft_token=NO_DRAFT, draft_index=3))
    assert record.coverage == 1.0
