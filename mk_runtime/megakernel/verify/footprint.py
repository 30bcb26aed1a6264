"""What each task reads and writes, for the checker."""

from typing import NamedTuple

from mk_runtime.megakernel.geometry import TILE_ROWS, Geometry
from mk_runtime.megakernel.tasks import Op, Task

_SHARES = 4096
"""Work that is divided on the device is tracked in this many equal fractions."""
_RESIDUAL = ("residual", "normed")


class Access(NamedTuple):
    buffer: str
    cells: range
    version: int
    """Which of the step's successive contents of the buffer, mostly a layer."""


def buffer_sizes(geometry: Geometry) -> dict[str, int]:
    heads = geometry.attention.kv_heads
    return {
        "residual": geometry.hidden_tiles,
        "normed": geometry.hidden_tiles,
        "router logits": (len(geometry.spec.layers) + 1) * geometry.hidden_tiles,
        "qkv": geometry.qkv_rows // TILE_ROWS,
        "partials": heads * geometry.splits,
        "attended": heads * geometry.slices_per_kv_head * _cells_a_slice(geometry),
        "activations": _SHARES,
        "logits": geometry.spec.vocab_size // TILE_ROWS,
    }


def _cells_a_slice(geometry: Geometry) -> int:
    """Enough that `attended` also divides evenly among the parts of DELTA_NET."""
    return geometry.sms if geometry.spec.delta_net else 1


class Footprints:
    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry
        self._sequential = geometry.spec.block == "sequential"
        self._whole = {name: range(size) for name, size in buffer_sizes(geometry).items()}

    def _all_of(self, buffer: str, version: int) -> Access:
        return Access(buffer, self._whole[buffer], version)

    def _router_terms(self, layer: int, tiles: range) -> Access:
        """Each layer's logits have their own place, and a term from each tile of the residual."""
        start = layer * self._geometry.hidden_tiles
        return Access("router logits", range(start + tiles.start, start + tiles.stop), 0)

    def reads(self, task: Task) -> list[Access]:
        geometry, layer, tiles = self._geometry, task.layer, task.tile_range
        match task.op:
            case Op.QKV:
                return [self._all_of("normed", 2 * layer)]
            case Op.TOP_K:
                return [self._router_terms(layer, self._whole["residual"])]
            case Op.GATE_UP:
                return [self._all_of("normed", 2 * layer + self._sequential)]
            case Op.ATTENTION:
                return [Access("qkv", geometry.qkv_tiles(task.first // task.parts), layer)]
            case Op.DELTA_NET:
                return [Access("qkv", range(geometry.recurrent_tiles[-1].stop), layer)]
            case Op.COMBINE:
                first, last = (
                    tile // geometry.slices_per_kv_head for tile in (tiles[0], tiles[-1])
                )
                partials = range(first * task.parts, (last + 1) * task.parts)
                gates = range(geometry.qkv_tiles(first).start, geometry.qkv_tiles(last).stop)
                gated = [Access("qkv", gates, layer)] if geometry.attention.gated else []
                return [Access("partials", partials, layer), *gated]
            case Op.ATTENTION_OUT:
                return [self._all_of("attended", layer), Access("residual", tiles, 2 * layer)]
            case Op.DOWN:
                return [
                    self._all_of("activations", layer),
                    Access("residual", tiles, 2 * layer + 1),
                ]
            case Op.HEAD:
                return [self._all_of("normed", 2 * len(geometry.spec.layers))]
        return []

    def writes(self, task: Task) -> list[Access]:
        layer, tiles = task.layer, task.tile_range
        match task.op:
            case Op.EMBED | Op.JOIN | Op.DOWN:
                following = layer + (task.op == Op.DOWN)
                routed = [] if self._sequential else [self._router_terms(following, tiles)]
                return [Access(name, tiles, 2 * following) for name in _RESIDUAL] + routed
            case Op.ATTENTION_OUT if self._sequential:
                routed = [self._router_terms(layer, tiles)]
                return [Access(name, tiles, 2 * layer + 1) for name in _RESIDUAL] + routed
            case Op.ATTENTION_OUT:
                return [Access("residual", tiles, 2 * layer + 1)]
            case Op.ATTENTION:
                return [Access("partials", range(task.first, task.first + 1), layer)]
            case Op.GATE_UP:
                start, stop = (
                    _SHARES * part // task.parts for part in (task.first, task.first + 1)
                )
                return [Access("activations", range(start, stop), layer)]
            case Op.HEAD:
                return [Access("logits", tiles, 0)]
            case Op.QKV:
                return [Access("qkv", tiles, layer)]
            case Op.COMBINE:
                each = _cells_a_slice(self._geometry)
                return [Access("attended", range(tiles.start * each, tiles.stop * each), layer)]
            case Op.DELTA_NET:  # No other task touches its heads' states and journals.
                each = len(self._whole["attended"]) // task.parts
                return [
                    Access("attended", range(task.first * each, (task.first + 1) * each), layer)
                ]
        return []
