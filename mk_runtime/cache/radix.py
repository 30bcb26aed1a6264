"""The adapter over SGLang's radix cache and allocators. Their tensors stay on the CPU.

SGLang counts in tokens. We give it pages in their place: an element of a key is the bytes of a
page's 64 ids, and a slot is a page number. Every key and value is then 64 times shorter.
"""

from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import EvictParams, InsertParams, MatchPrefixParams
from sglang.srt.mem_cache.base_swa_memory_pool import BaseSWAKVPool
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from mk_runtime.cache.pools import ByPool, PageTables

# A conversation forks in two where a turn drops the reasoning. More branches mean a shared prompt.
SHARED_PROMPT_BRANCHES = 3


@dataclass(frozen=True)
class Prefix:
    """Whole pages of tokens, from position 0."""

    pages: list[bytes]
    namespace: str | None

    def head(self, pages: int) -> "Prefix":
        return Prefix(self.pages[:pages], self.namespace)


@dataclass(frozen=True)
class Match:
    node: int
    """Where the usable part ends."""
    usable: int
    """The longest prefix, in pages, that is cached together with the window at its end."""
    known: int
    """The longest prefix that the full pool holds."""


@dataclass(frozen=True)
class Pin:
    """Keeps a cached prefix and its last window from eviction."""

    tables: PageTables
    lock: Any


class PageTree:
    """Owns every page that is free or cached. `window` is in pages, and 0 without one."""

    def __init__(self, capacity: ByPool[int], window: int) -> None:
        self.capacity = capacity
        self.window = window
        components: tuple[ComponentType, ...] = (ComponentType.FULL,)
        if window:
            components += (ComponentType.SWA,)
            self._allocator = SWATokenToKVPoolAllocator(
                capacity.full, capacity.sliding, 1, torch.uint8, "cpu", _PairingOnly(), False
            )
            self._free = [self._allocator.full_attn_allocator, self._allocator.swa_attn_allocator]
        else:
            self._allocator = TokenToKVPoolAllocator(capacity.full, torch.uint8, "cpu", None, False)
            self._free = [self._allocator]
        self._tree = UnifiedRadixCache(
            CacheInitParams(
                disable=False,
                req_to_token_pool=None,
                token_to_kv_pool_allocator=self._allocator,
                page_size=1,
                tree_components=components,
                sliding_window_size=window or None,
                tree_core_backend="python",
            )
        )

    def available(self, sliding: bool) -> int:
        """Pages that are free, or cached and not pinned."""
        if sliding and not self.window:
            return 0
        evictable = self._tree.swa_evictable_size if sliding else self._tree.full_evictable_size
        return int(self._free[sliding].available_size() + evictable())

    def unused(self, sliding: bool) -> int:
        """Pages that hold nothing."""
        return int(self._free[sliding].available_size()) if self.window or not sliding else 0

    def allocate(self, sliding: bool, count: int) -> list[int]:
        """At most `available` pages. Evicts as needed."""
        if count <= 0:
            return []
        short = count - self._free[sliding].available_size()
        if short > 0:
            self._tree.evict(EvictParams(swa_num_tokens=short) if sliding else EvictParams(short))
        return list(self._free[sliding].alloc(count).tolist())

    def free(self, sliding: bool, pages: list[int]) -> None:
        """Take back pages that were never inserted."""
        if pages:
            self._free[sliding].free(torch.tensor(pages))

    def match(self, prefix: Prefix) -> Match:
        """Also counts as a use of the usable part."""
        found = self._tree.match_prefix(MatchPrefixParams(key=_key(prefix)))
        return Match(found.last_device_node, found.device_prefix_len, found.full_kv_hit_length)

    def pin(self, node: int) -> Pin:
        """`node` comes from `match` or `insert`, with no allocation since."""
        full = self._tree.path_device_indices(node)
        sliding = []
        if self.window:
            self._split_at_window(node)
            behind = max(0, len(full) - self.window)
            sliding = [0] * behind + self._pairing[full[behind:]].tolist()
            if 0 in sliding[behind:]:
                raise RuntimeError("A prefix was pinned whose window the cache does not hold.")
        return Pin(ByPool(full.tolist(), sliding), self._tree.lock(node))

    def unpin(self, pin: Pin) -> None:
        self._tree.unlock(pin.lock)

    def insert(self, prefix: Prefix, tables: PageTables, pinned: int, released: int) -> int:
        """Take over the prefix's pages past the first `pinned`, and free any that are duplicates.

        The first `released` entries of the sliding table no longer hold a page. Returns the
        node at which the prefix ends.
        """
        end = len(prefix.pages)
        full = torch.tensor(tables.full[:end], dtype=torch.int64)
        params = InsertParams(key=_key(prefix), value=full, prev_prefix_len=pinned)
        if self.window:
            own = max(pinned, released)
            self._pairing[full[own:]] = torch.tensor(tables.sliding[own:end], dtype=torch.int64)
            params.set_evicted_seqlen(ComponentType.SWA, released)
        return int(self._tree.insert(params).last_device_node)

    def demote_passed_windows(self, pin: Pin, system_pages: int) -> None:
        """Make the sliding pages that a conversation has left behind the first to be evicted.

        By age alone, a busy conversation's old windows would outlive the current window of one
        that waits for a tool. The window at the end of a shared prompt is spared.
        """
        if not self.window:
            return
        core = self._tree.tree_core
        by_age = core.lru_lists[ComponentType.SWA]
        node, wanted = core.node_by_id(pin.lock.node), self.window + 1
        end = len(pin.tables.full)
        while node is not core.root_node:
            if end == system_pages or len(node.children) >= SHARED_PROMPT_BRANCHES:
                wanted = self.window + 1
            if wanted <= 0 and by_age.in_list(node):
                oldest = by_age.get_lru_no_lock()
                if oldest is not None and oldest is not node:
                    by_age.remove_node(node)
                    by_age.insert_after(oldest, node)
            wanted -= len(node.key)
            end -= len(node.key)
            node = node.parent

    def clear(self) -> None:
        """Only while no page is pinned or lent."""
        self._tree.reset()
        self._allocator.clear()

    def all_pages(self) -> PageTables:
        """Every page that is free or cached, once for each place that holds it. Slow."""
        self._tree.sanity_check()
        pages: PageTables = ByPool([], [])
        nodes = list(self._tree.tree_core.root_node.children.values())
        while nodes:
            node = nodes.pop()
            nodes += node.children.values()
            for held, component in zip(pages, self._tree.tree_components, strict=False):
                if (value := node.component_data[component].value) is not None:
                    held += value.tolist()
        for held, free in zip(pages, self._free, strict=False):
            held += free.get_all_free_pages().tolist()
        return pages

    @property
    def _pairing(self) -> torch.Tensor:
        """The sliding page that goes with each cached full page, or 0."""
        pairing: torch.Tensor = self._allocator.full_to_swa_index_mapping
        return pairing

    def _split_at_window(self, end: int) -> None:
        """Locks take whole nodes, so one has to begin where the window does."""
        core = self._tree.tree_core
        node, wanted = core.node_by_id(end), self.window
        while node is not core.root_node and len(node.key) < wanted:
            wanted -= len(node.key)
            node = node.parent
        if len(node.key) > wanted:
            core._split_node(node.key, node, len(node.key) - wanted)


def _key(prefix: Prefix) -> RadixKey:
    return RadixKey(prefix.pages, extra_key=prefix.namespace)


class _PairingOnly(BaseSWAKVPool):
    """The allocator insists on a pool, and asks it only which sliding slot a full slot has."""

    def __init__(self) -> None:
        pass

    def register_mapping(self, full_to_swa_index_mapping: torch.Tensor) -> None:
        self.full_to_swa_index_mapping = full_to_swa_index_mapping

    def translate_loc_from_full_to_swa(self, kv_indices: torch.Tensor) -> torch.Tensor:
        return self.full_to_swa_index_mapping[kv_indices]

    def _holds_no_bytes(self, *args: object, **kwargs: object) -> Any:
        raise TypeError("Keys and values live in KvPools.")

    get_key_buffer = get_value_buffer = get_kv_buffer = _holds_no_bytes
    set_kv_buffer = get_state_buf_infos = _holds_no_bytes
