"""What the prefix cache's adapter needs from the inside of SGLang's radix tree."""

from collections.abc import Iterator
from typing import Any

from sglang.srt.mem_cache.base_swa_memory_pool import BaseSWAKVPool
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType


class EmptyPool(BaseSWAKVPool):
    """The allocator insists on a pool, but asks it only which sliding slot a full slot has."""

    def __init__(self) -> None:
        pass

    def register_mapping(self, full_to_swa_index_mapping: Any) -> None:
        self.full_to_swa_index_mapping = full_to_swa_index_mapping

    def translate_loc_from_full_to_swa(self, kv_indices: Any) -> Any:
        return self.full_to_swa_index_mapping[kv_indices]

    get_key_buffer = get_value_buffer = get_kv_buffer = set_kv_buffer = get_state_buf_infos = None


def path_to_root(tree: Any, node_id: int) -> Iterator[Any]:
    node = tree.tree_core.node_by_id(node_id)
    while node is not tree.tree_core.root_node:
        yield node
        node = node.parent


def node_at(tree: Any, key: Any) -> int:
    """Where a key ends that the tree holds, and that has just been matched."""
    node, offset = tree.tree_core.root_node, 0
    while offset < len(key):
        node = node.children[key.child_key_at(offset, 1)]
        offset += len(node.key)
    return int(node.id)


def split_before(tree: Any, node_id: int, distance: int) -> None:
    """Make a node begin that many keys before the end of the given one."""
    for node in path_to_root(tree, node_id):
        if len(node.key) > distance:
            tree.tree_core._split_node(node.key, node, len(node.key) - distance)
        if (distance := distance - len(node.key)) <= 0:
            return


def evict_window_first(tree: Any, node: Any) -> None:
    by_age = tree.tree_core.lru_lists[ComponentType.SWA]
    if by_age.in_list(node) and (oldest := by_age.get_lru_no_lock()) not in (None, node):
        by_age.remove_node(node)
        by_age.insert_after(oldest, node)
