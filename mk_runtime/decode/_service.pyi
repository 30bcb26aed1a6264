from collections.abc import Iterable, Sequence
from typing import TypeAlias

from mk_runtime.cache.pools import PageTables
from mk_runtime.decode.interface import Row
from mk_runtime.sampling.params import Mask

PAGE_TOKENS: int
MAX_POSITIONS: int
MAX_STOP_TOKENS: int
MAX_TOP_LOGPROBS: int
MAX_SCORED_TOKENS: int

_Tokens: TypeAlias = list[
    tuple[int, int, float, tuple[tuple[int, float], ...], tuple[float, ...], int, int, bool]
]

class DecodeThread:
    def __init__(
        self,
        device: int,
        columns: int,
        vocabulary: int,
        table_pages: int,
        pool_pages: Sequence[int],
        positions: int,
        has_draft_model: bool,
    ) -> None: ...
    def resume(self, rows: Iterable[Row], stream: int) -> None: ...
    def grant(self, row: int, pages: PageTables) -> None: ...
    def allow(self, row: int, mask: Mask) -> None: ...
    def limit_draft(self, row: int, tokens: int) -> None: ...
    def poll(self, timeout: float) -> _Tokens: ...
    def park(self) -> _Tokens: ...
    def close(self) -> None: ...
