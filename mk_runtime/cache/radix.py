"""The adapter over SGLang's radix cache and allocators. Their tensors stay on the CPU.

SGLang counts in tokens. We give it pages in their place: an element of a key is the bytes of a
page's 64 ids, and a slot is a page number. Every key and value is then 64 times shorter.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import EvictParams, InsertParams, MatchPrefixParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from mk_frontend.sglang_compat import radix_tree
from mk_runtime.cache.groups import FULL, SLIDING
from mk_runtime.cache.pools import PageTables

# A conversation forks in two where a turn drops the reasoning. More branches mean a shared prompt.
SHARED_PROMPT_BRANCHES = 3


@dataclass(frozen=True)
class Prefix:
    """Whole pages of tokens, from position 0."""

    pages: list[bytes]
    namespace: str | None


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

    pages: PageTables
    lock: Any


class PageTree:
    """Owns every page that is free or cached. `window` is in pages, and 0 without one."""

    def __init__(self, capacity: Sequence[int], window: int) -> None:
        self.window = window
        components: tuple[ComponentType, ...] = (ComponentType.FULL,)
        if window:
            components += (ComponentType.SWA,)
            self._allocator = SWATokenToKVPoolAllocator(
                *capacity, 1, torch.uint8, "cpu", radix_tree.EmptyPool(), False
            )
            self._free = [self._allocator.full_attn_allocator, self._allocator.swa_attn_allocator]
        else:
            self._allocator = TokenToKVPoolAllocator(*capacity, torch.uint8, "cpu", None, False)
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

    def available(self, group: int) -> int:
        """Pages that are free, or cached and not pinned."""
        evictable = (self._tree.full_evictable_size, self._tree.swa_evictable_size)[group]
        return self.unused(group) + int(evictable())

    def unused(self, group: int) -> int:
        """Pages that hold nothing."""
        return int(self._free[group].available_size())

    def allocate(self, group: int, count: int) -> list[int]:
        """At most `available` pages. Evicts as needed."""
        if count <= 0:
            return []
        if (short := count - self.unused(group)) > 0:
            self._tree.evict(EvictParams(**{("num_tokens", "swa_num_tokens")[group]: short}))
        return list(self._free[group].alloc(count).tolist())

    def free(self, group: int, pages: list[int]) -> None:
        """Take back pages that were never inserted."""
        if pages:
            self._free[group].free(torch.tensor(pages))

    def match(self, prefix: Prefix) -> Match:
        """Also counts as a use of the usable part."""
        found = self._tree.match_prefix(MatchPrefixParams(key=_key(prefix)))
        return Match(found.last_device_node, found.device_prefix_len, found.full_kv_hit_length)

    def pin(self, node: int) -> Pin:
        """`node` comes from `match` or `insert`, with no allocation since."""
        full = self._tree.path_device_indices(node)
        pages = [full.tolist()]
        if self.window:
            # Locks take whole nodes, so one has to begin where the window does.
            radix_tree.split_before(self._tree, node, self.window)
            window = self._allocator.full_to_swa_index_mapping[full[-self.window :]].tolist()
            if 0 in window:
                raise RuntimeError("A prefix was pinned whose window the cache does not hold.")
            pages.append([0] * (len(full) - len(window)) + window)
        return Pin(pages, self._tree.lock(node))

    def pin_without_window(self, prefix: Prefix) -> Pin:
        """The full group must hold all of the prefix."""
        self.match(prefix)
        node = radix_tree.node_at(self._tree, _key(prefix))
        full = self._tree.path_device_indices(node).tolist()
        return Pin([full, [0] * len(full)], self._tree.lock(node, [ComponentType.SWA]))

    def unpin(self, pin: Pin) -> None:
        self._tree.unlock(pin.lock)

    def insert(self, prefix: Prefix, pages: PageTables, pinned: int, released: int) -> int:
        """Take over the prefix's pages past the first `pinned`, and free any that are duplicates.

        The first `released` entries of the sliding table no longer hold a page. Returns the
        node at which the prefix ends.
        """
        end = len(prefix.pages)
        full = torch.tensor(pages[FULL][:end], dtype=torch.int64)
        params = InsertParams(key=_key(prefix), value=full, prev_prefix_len=pinned)
        if self.window:
            own = max(pinned, released)
            sliding = torch.tensor(pages[SLIDING][own:end], dtype=torch.int64)
            self._allocator.full_to_swa_index_mapping[full[own:]] = sliding
            params.set_evicted_seqlen(ComponentType.SWA, released)
        return int(self._tree.insert(params).last_device_node)

    def demote_passed_windows(self, pin: Pin, system_pages: int) -> None:
        """Make the sliding pages that a conversation has left behind the first to be evicted.

        By age alone, a busy conversation's old windows would outlive the current window of one
        that waits for a tool. The window at the end of a shared prompt is spared.
        """
        end, spared = len(pin.pages[FULL]), self.window + 1
        for node in radix_tree.path_to_root(self._tree, pin.lock.node) if self.window else ():
            if end == system_pages or len(node.children) >= SHARED_PROMPT_BRANCHES:
                spared = self.window + 1
            if spared <= 0:
                radix_tree.evict_window_first(self._tree, node)
            spared -= len(node.key)
            end -= len(node.key)

    def clear(self) -> None:
        """Only while no page is pinned or handed out."""
        self._tree.reset()
        self._allocator.clear()

    def all_pages(self) -> PageTables:
        """Every page that is free or cached, once for each place that holds it. Slow."""
        self._tree.sanity_check()
        pages = [free.get_all_free_pages().tolist() for free in self._free]
        nodes = list(self._tree.tree_core.root_node.children.values())
        while nodes:
            node = nodes.pop()
            nodes += node.children.values()
            for held, component in zip(pages, self._tree.tree_components, strict=True):
                if (value := node.component_data[component].value) is not None:
                    held += value.tolist()
        return pages


def _key(prefix: Prefix) -> RadixKey:
    return RadixKey(prefix.pages, extra_key=prefix.namespace)
