"""What each task reads and writes, for the checker."""

from typing import NamedTuple

from mk_runtime.megakernel.geometry import TILE_ROWS, Geometry
from mk_runtime.megakernel.tasks import Op, Task
from mk_runtime.models.spec import ExpertMlp

_SHARES = 4096
"""Work that is divided on the device is tracked in this many equal fractions."""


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
        "shared activations": _SHARES,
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

    def _residual(self, task: Task, updates: int) -> Access:
        """A layer updates it up to three times: attention, any shared expert, and the MLP."""
        return Access("residual", task.tile_range, 3 * task.layer + updates)

    def reads(self, task: Task) -> list[Access]:
        geometry, layer, tiles = self._geometry, task.layer, task.tile_range
        match task.op:
            case Op.QKV:
                return [self._all_of("normed", 2 * layer)]
            case Op.TOP_K:
                return [self._router_terms(layer, self._whole["residual"])]
            case Op.GATE_UP | Op.SHARED_GATE_UP:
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
                return [self._all_of("attended", layer), self._residual(task, 0)]
            case Op.SHARED_DOWN:
                return [self._all_of("shared activations", layer), self._residual(task, 1)]
            case Op.DOWN:
                routed = isinstance(geometry.spec.layers[layer].mlp, ExpertMlp)
                updates = 1 + (routed and geometry.has_shared_expert)
                return [self._all_of("activations", layer), self._residual(task, updates)]
            case Op.HEAD:
                return [self._all_of("normed", 2 * len(geometry.spec.layers))]
        return []

    def writes(self, task: Task) -> list[Access]:
        layer, tiles = task.layer, task.tile_range
        match task.op:
            case Op.EMBED | Op.JOIN | Op.DOWN:
                following = layer + (task.op == Op.DOWN)
                routed = [] if self._sequential else [self._router_terms(following, tiles)]
                residual = self._residual(task._replace(layer=following), 0)
                return [residual, Access("normed", tiles, 2 * following), *routed]
            case Op.ATTENTION_OUT if self._sequential:
                normed = Access("normed", tiles, 2 * layer + 1)
                return [self._residual(task, 1), normed, self._router_terms(layer, tiles)]
            case Op.ATTENTION_OUT:
                return [self._residual(task, 1)]
            case Op.SHARED_DOWN:
                return [self._residual(task, 2)]
            case Op.ATTENTION:
                return [Access("partials", range(task.first, task.first + 1), layer)]
            case Op.GATE_UP | Op.SHARED_GATE_UP:
                start, stop = (
                    _SHARES * part // task.parts for part in (task.first, task.first + 1)
                )
                buffer = "activations" if task.op == Op.GATE_UP else "shared activations"
                return [Access(buffer, range(start, stop), layer)]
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
