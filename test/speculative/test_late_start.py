"""On a GPU, a draft model's prefill mends FlashInfer's attention so that it leaves out key 0."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from mk_runtime.cache.groups import CacheGroup
from mk_runtime.forward.attention.late_start import LateStartAttention
from mk_runtime.forward.attention.plain import PlainAttention
from mk_runtime.forward.batch import Chunk
from mk_runtime.models.spec import Attention

CPU = torch.device("cpu")


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize("spans", [[(1, 128)], [(69, 72), (70, 71), (1, 5)], [(100, 128)]], ids=str)
def test_no_query_sees_the_first_key(window, spans):
    mixer = Attention(2, 2, 8, None, window=window)
    group = CacheGroup("sliding" if window else "full", (0,), mixer, torch.float32)
    sees_all = PlainAttention(group, 0, CPU)  # Stands in for FlashInfer.
    late = LateStartAttention(
        sees_all, replace(group, attention=replace(mixer, first_key=1)), 0, CPU
    )
    torch.manual_seed(0)
    pages = torch.randn(2, 2, 2, 64, 8)  # Keys and values, each [page, head, token, dim].
    positions = torch.cat([torch.arange(*span) for span in spans])
    queries = torch.randn(len(positions), 2, 8)

    late.plan([Chunk([0] * (end - start), start, [[0, 1]]) for start, end in spans])
    behind = positions[:, None] - torch.arange(128)
    visible = (behind >= 0) & (behind < (window or 128)) & (torch.arange(128) > 0)
    keys, values = pages.transpose(1, 2).flatten(2, 3)
    expected = F.scaled_dot_product_attention(queries.transpose(0, 1), keys, values, visible)
    torch.testing.assert_close(late(queries, *pages), expected.transpose(0, 1))
