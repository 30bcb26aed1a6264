"""The count of reasoning tokens, against SGLang's own."""

import random
from types import SimpleNamespace

from sglang.srt.managers.schedule_batch import Req

from mk_frontend.grammar.thinking import Thinking


def test_the_count_agrees_with_sglang_s():
    pick = random.Random(0)
    for _ in range(500):
        start, end = (pick.choices(range(2), k=pick.randint(least, 3)) for least in (0, 1))
        ours = Thinking(end, start)
        theirs = SimpleNamespace(
            reasoning_tokens=0,
            _is_reasoning_over=False,
            _think_end_matcher=None,
            _think_end_match_len=0,
            _think_start_match_len=0,
        )
        theirs.update_reasoning_tokens = Req.update_reasoning_tokens.__get__(theirs)
        for token in pick.choices(range(2), k=15):
            ours.feed(token)
            Req.update_self_opened_reasoning_tokens(theirs, token, start, end)
            assert (ours.tokens, ours.is_over) == (
                theirs.reasoning_tokens,
                theirs._is_reasoning_over,
            )
