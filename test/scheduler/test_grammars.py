"""The hand-over of masks, with a made-up grammar that depends on all of the output."""

import numpy as np
import pytest

from decode.driving import as_mask
from mk_frontend.messages import Stopped
from support.toy_scheduler import VOCABULARY, Bench, random_tokens


class Checksum:
    """Each token agrees, modulo 3, with the sum of those before it and their number."""

    def __init__(self, length):
        self.length, self.tokens = length, []

    @property
    def mask(self):
        return as_mask(np.arange(VOCABULARY) % 3 == (sum(self.tokens) + len(self.tokens)) % 3)

    def accept(self, token):
        assert self.mask[0] >> token & 1
        self.tokens.append(token)
        return Stopped(token) if len(self.tokens) == self.length else None


@pytest.mark.parametrize("run_ahead", [None, 1])
@pytest.mark.parametrize("slots", [0, 8])
def test_masks_hold_across_parks_and_preemption(run_ahead, slots):
    def submit(bench, seed, **options):
        return bench.submit(random_tokens(40, seed), 200, temperature=1.0, seed=seed, **options)

    bench, grammars = (
        Bench(full=12, run_ahead=run_ahead, slots=slots),
        [Checksum(-1), Checksum(-1), Checksum(190)],
    )
    plain = submit(bench, 9)
    names = [submit(bench, seed, constraint=each) for seed, each in enumerate(grammars)]
    bench.drain()
    answers = [bench.answers[name] for name in names]
    assert [answer.tokens for answer in answers] == [each.tokens for each in grammars]
    assert [len(answer.tokens) for answer in answers] == [200, 200, 190]
    assert answers[-1].retractions > 0
    bench.check(plain)

    alone = Bench(slots=slots)
    name = submit(alone, 2, constraint=Checksum(190))
    alone.drain()
    assert alone.answers[name].tokens == answers[-1].tokens
