"""Estimates which of FlashInfer's kernels is fastest for a batch, and how to split its keys."""

from collections.abc import Sequence

from mk_runtime.forward.batch import Chunk
from mk_runtime.models.spec import Attention
from mk_runtime.sizes import ceil_div

MAX_SPLIT_QUERIES = 6144
"""Each split has a copy of the queries and an output, and this limits their total."""
_TILE_QUERIES = 128
_FA2_COST = 2.0
"""The time that fa2 takes for a query and a key, when fa3 takes 1 and both fill the GPU."""
_LONG_PREFIX = 16_384
_FEWEST_SPLIT_QUERIES = 64
"""With fewer, copying the prefix takes longer than fa2's whole attention."""
_MOST_SPLITS = 8
_SPLIT_COST = 0.01


def faster_backend(chunks: Sequence[Chunk], window: int | None, heads: int, sms: int) -> str:
    """fa3 gives one SM a whole tile of one head's queries. fa2 is slower, but splits the keys."""
    longest = padded_work = work = 0.0
    for chunk in chunks:
        queries = len(chunk.tokens)
        keys = min(chunk.start + (queries + 1) / 2, window or chunk.end)
        longest = max(longest, _TILE_QUERIES * keys)
        padded_work += ceil_div(queries, _TILE_QUERIES) * _TILE_QUERIES * keys * heads
        work += queries * keys * heads
    return "fa3" if max(longest, padded_work / sms) <= _FA2_COST * work / sms else "fa2"


def gains_from_splits(chunk: Chunk, mixer: Attention) -> bool:
    return has_long_prefix(chunk, mixer) and len(chunk.tokens) >= _FEWEST_SPLIT_QUERIES


def has_long_prefix(chunk: Chunk, mixer: Attention) -> bool:
    return mixer.window is None and chunk.start >= _LONG_PREFIX


def best_splits(queries: int, mixer: Attention, sms: int) -> int:
    """The number of splits whose tiles come closest to filling whole waves of SMs."""
    tiles = ceil_div(queries * mixer.query_heads // mixer.kv_heads, _TILE_QUERIES) * mixer.kv_heads
    most = max(1, min(_MOST_SPLITS, MAX_SPLIT_QUERIES // queries))

    def time(splits: int) -> float:
        return ceil_div(tiles * splits, sms) / splits * (1 + _SPLIT_COST * splits)

    return min(range(1, most + 1), key=time)
