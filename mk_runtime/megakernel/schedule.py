"""Lays one decode step out over the SMs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

from mk_runtime.megakernel.geometry import TILE_ROWS, Geometry
from mk_runtime.megakernel.tasks import Op, Schedule, Task, Wait
from mk_runtime.models.spec import DeltaNet, ExpertMlp
from mk_runtime.sizes import ceil_div

BATCH_SIZES = (1, 2, 4, 8, 16, 32)


def build_schedule(geometry: Geometry, columns: int) -> Schedule:
    builder = _Builder(geometry)
    embedded = builder.counter("embedding")
    builder.on_owners(Task(Op.JOIN if geometry.is_drafter else Op.EMBED, signal=embedded))
    residual = builder.full(embedded)
    block = (
        builder.parallel_block if geometry.spec.block == "parallel" else builder.sequential_block
    )
    for layer in range(len(geometry.spec.layers)):
        residual = block(layer, residual)
    vocab_tiles = range(geometry.spec.vocab_size // TILE_ROWS)
    builder.spread(Task(Op.HEAD, input=residual), vocab_tiles, range(geometry.sms))
    placed, counters = tuple(builder.placed), tuple(builder.names)
    return Schedule(columns, geometry.sms, placed, counters)


def _even_shares(items: range, sms: Sequence[int]) -> Iterator[tuple[int, range]]:
    edges = (ceil_div(len(items) * i, len(sms)) for i in range(len(sms) + 1))
    for sm, (start, stop) in zip(sms, pairwise(edges), strict=True):
        if start < stop:
            yield sm, items[start:stop]


class _Builder:
    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self.placed: list[tuple[int, Task]] = []
        self.names: list[str] = []
        self._arrivals: Counter[int] = Counter()

    def counter(self, name: str) -> int:
        self.names.append(name)
        return len(self.names) - 1

    def full(self, counter: int) -> Wait:
        """Waits for every task that has been placed to signal `counter`."""
        return Wait(counter, self._arrivals[counter])

    def place(self, sm: int, task: Task) -> None:
        self.placed.append((sm, task))
        self._arrivals[task.signal] += 1

    def spread(self, task: Task, tiles: range, sms: Sequence[int]) -> None:
        for sm, share in _even_shares(tiles, sms):
            self.place(sm, task._replace(first=share.start, tiles=len(share)))

    def on_owners(self, task: Task) -> None:
        each = self.geometry.owned_tiles
        for sm in range(self.geometry.owners):
            tiles = min(each, self.geometry.hidden_tiles - sm * each)
            self.place(sm, task._replace(first=sm * each, tiles=tiles))

    def parallel_block(self, layer: int, residual: Wait) -> Wait:
        """Alternates the branches, so that each hand-off hides behind the other's loads."""
        shared = self.start_mlp(layer, residual)
        gate_up = Task(Op.GATE_UP, layer, input=residual)
        partials = self.attention_by_head(layer, residual)
        self.on_every_sm(gate_up, 0, 2)
        attended = self.combine(layer, partials)
        # An SM finishes its tasks in order, so the second half signals for both.
        activations = self.counter(f"layer {layer} gate and up")
        self.on_every_sm(gate_up._replace(signal=activations), 1, 2)
        self.on_owners(Task(Op.ATTENTION_OUT, layer, input=attended))
        return self.down(layer, self.full(activations), shared)

    def sequential_block(self, layer: int, residual: Wait) -> Wait:
        """Only the ring hides a hand-off here, by filling with the weights that come next."""
        if isinstance(self.geometry.spec.layers[layer].mixer, DeltaNet):
            attended = self.delta_net(layer, residual)
        else:
            attended = self.combine(layer, self.attention_by_head(layer, residual))
        # No expert is known yet, so their wait goes to the next layer's weights.
        is_dense = not isinstance(self.geometry.spec.layers[layer].mlp, ExpertMlp)
        self.prefetch(*((Op.GATE_UP, layer) if is_dense else (Op.QKV, layer + 1)))
        published = self.counter(f"layer {layer} residual after attention")
        self.on_owners(Task(Op.ATTENTION_OUT, layer, input=attended, signal=published))
        residual = self.full(published)
        shared = self.start_mlp(layer, residual)
        activations = self.counter(f"layer {layer} gate and up")
        self.on_every_sm(Task(Op.GATE_UP, layer, input=residual, signal=activations), 0, 1)
        if is_dense:
            self.prefetch(Op.QKV, layer + 1)
        return self.down(layer, self.full(activations), shared)

    def prefetch(self, op: Op, layer: int) -> None:
        """Each SM takes about the rows that it will multiply. Of `gate_up`, those of the gate."""
        if layer < len(layers := self.geometry.spec.layers):
            own = layers[layer]
            rows = sum(own.mixer.projections) if op == Op.QKV else own.mlp.width
            task = Task(Op.PREFETCH, layer, parts=op)
            self.spread(task, range(rows // TILE_ROWS), range(self.geometry.sms))

    def start_mlp(self, layer: int, residual: Wait) -> Wait | None:
        """Places any choice of experts, and the first half of any shared one. Returns its wait."""
        if not isinstance(self.geometry.spec.layers[layer].mlp, ExpertMlp):
            return None
        self.on_every_sm(Task(Op.TOP_K, layer, input=residual), 0, 1)
        if not self.geometry.has_shared_expert:
            return None
        counter = self.counter(f"layer {layer} shared gate and up")
        self.on_every_sm(Task(Op.SHARED_GATE_UP, layer, input=residual, signal=counter), 0, 1)
        return self.full(counter)

    def down(self, layer: int, activations: Wait, shared: Wait | None) -> Wait:
        if shared:
            self.on_owners(Task(Op.SHARED_DOWN, layer, input=shared))
        published = self.counter(f"layer {layer} residual")
        self.on_owners(Task(Op.DOWN, layer, input=activations, signal=published))
        return self.full(published)

    def attention_by_head(self, layer: int, residual: Wait) -> list[Wait]:
        projected = [
            self.qkv(layer, head, residual) for head in range(self.geometry.attention.kv_heads)
        ]
        return [self.attention(layer, head, wait) for head, wait in enumerate(projected)]

    def qkv(self, layer: int, kv_head: int, residual: Wait) -> Wait:
        counter = self.counter(f"layer {layer} QKV of KV head {kv_head}")
        task = Task(Op.QKV, layer, input=residual, signal=counter)
        self.spread(task, self.geometry.qkv_tiles(kv_head), self._owners_for(kv_head))
        return self.full(counter)

    def attention(self, layer: int, kv_head: int, projected: Wait) -> Wait:
        counter = self.counter(f"layer {layer} attention of KV head {kv_head}")
        splits = self.geometry.splits
        for part in range(kv_head * splits, (kv_head + 1) * splits):
            task = Task(Op.ATTENTION, layer, part, parts=splits, input=projected, signal=counter)
            self.place(part % self.geometry.sms, task)
        return self.full(counter)

    def combine(self, layer: int, partials: Sequence[Wait]) -> Wait:
        counter = self.counter(f"layer {layer} combine")
        each = self.geometry.slices_per_kv_head
        for head, wait in enumerate(partials):
            task = Task(Op.COMBINE, layer, parts=self.geometry.splits, input=wait, signal=counter)
            self.spread(task, range(head * each, (head + 1) * each), self._owners_for(head))
        return self.full(counter)

    def delta_net(self, layer: int, residual: Wait) -> Wait:
        """The steps and betas are few rows, which go to the SMs that own nothing, if any do."""
        owners, sms = self.geometry.owners, self.geometry.sms
        task = Task(Op.QKV, layer, input=residual, signal=self.counter(f"layer {layer} QKV"))
        most, steps_and_betas = self.geometry.recurrent_tiles
        self.spread(task, most, range(owners))
        self.spread(task, steps_and_betas, range(owners % sms, sms))
        counter = self.counter(f"layer {layer} delta rule")
        self.on_every_sm(
            Task(Op.DELTA_NET, layer, input=self.full(task.signal), signal=counter), 0, 1
        )
        return self.full(counter)

    def on_every_sm(self, task: Task, share: int, shares: int) -> None:
        """Cuts each SM's part of the work into `shares`, and places the one numbered `share`."""
        sms = self.geometry.sms
        for sm in range(sms):
            self.place(sm, task._replace(first=shares * sm + share, parts=shares * sms))

    def _owners_for(self, kv_head: int) -> range:
        owners = self.geometry.owners
        return range(kv_head % owners, owners, self.geometry.attention.kv_heads)
