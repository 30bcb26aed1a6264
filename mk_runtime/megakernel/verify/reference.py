"""Runs a schedule's tasks in PyTorch, on the same buffers as the kernel."""

import math
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mk_runtime.cache.pools import KvPools
from mk_runtime.forward.batch import first_visible
from mk_runtime.forward.ops.plain_ops import as_cached, expert_scores, norm_and_rotate, rotation_of
from mk_runtime.megakernel.drafting import Drafting
from mk_runtime.megakernel.geometry import SLICE_VALUES, TILE_ROWS, Geometry
from mk_runtime.megakernel.journals import Journals
from mk_runtime.megakernel.state import StepState
from mk_runtime.megakernel.tasks import Task
from mk_runtime.megakernel.verify.recurrent_head import RecurrentHead
from mk_runtime.models.drafts.weights import Biased
from mk_runtime.models.spec import Attention, ExpertMlp
from mk_runtime.models.weights import Matrix, Weights
from mk_runtime.sizes import MAX_COLUMNS, PAGE_TOKENS, ceil_div


class _Split(NamedTuple):
    """The keys of one column that fall into one split."""

    part: int
    column: int
    positions: range


class _UsedExpert(NamedTuple):
    place: int
    """Of its activations."""
    gate_up: Matrix
    down: Matrix
    columns: Tensor
    weights: Tensor


class ReferenceInterpreter:
    """Each operation is the method of its name. Every column is a sequence of its own."""

    def __init__(
        self,
        geometry: Geometry,
        weights: Weights,
        pools: KvPools,
        state: StepState,
        allowed_experts: Tensor | None = None,
        drafting: Drafting | None = None,
        journals: Journals | None = None,
    ) -> None:
        self._journals = journals
        self._allowed_experts, self._drafting = allowed_experts, drafting
        self._geometry, self._spec = geometry, geometry.spec
        self._weights, self._pools, self._state = weights, pools, state
        self._positions = {c: p for c, p in enumerate(state.positions.tolist()) if p >= 0}
        self._live = torch.tensor(list(self._positions), device=state.logits.device)
        self._residual = torch.zeros_like(state.normed, dtype=torch.float32)
        sums = (len(weights.layers), len(self._live), geometry.router_rows)
        self._router_sums = self._residual.new_zeros(sums)

    def run(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            getattr(self, task.op.name.lower())(task)

    def embed(self, task: Task) -> None:
        rows, tokens = _rows(task), self._state.tokens[self._live]
        self._residual[self._live, rows] = self._weights.embedding[tokens, rows].float()
        self._publish_input(task, 0)

    def join(self, task: Task) -> None:
        assert self._drafting
        rows, inputs = _rows(task), self._state.inputs[self._live]
        self._residual[self._live, rows] = _linear(inputs, self._drafting.projection[rows])
        self._publish_input(task, 0)

    def prefetch(self, task: Task) -> None:
        """It only warms a cache."""

    def top_k(self, task: Task) -> None:
        """The tasks that need the choice make it themselves, in `_route`."""

    def qkv(self, task: Task) -> None:
        mixer, state, rows = self._geometry.attention, self._state, _rows(task)
        if self._weights.layers[task.layer].delta_net:
            return self._recurrent_qkv(task)
        sources = torch.arange(sum(mixer.projections), device=self._live.device)
        queries, keys, values = (
            each.view(mixer.kv_heads, -1, mixer.head_size)
            for each in sources.split(mixer.projections)
        )
        by_kv_head = [queries, keys, values]
        if mixer.gated:
            by_kv_head = [queries[:, ::2], keys, values, queries[:, 1::2]]
        matrix = self._weights.layers[task.layer].qkv.pick(torch.cat(by_kv_head, 1).flatten()[rows])
        state.qkv[self._live, rows] = self._project(matrix).to(state.qkv.dtype)

    def attention(self, task: Task) -> None:
        mixer, state = self._geometry.attention, self._state
        kv_head, part = divmod(task.first, task.parts)
        group = mixer.query_heads // mixer.kv_heads
        heads = slice(kv_head * group, (kv_head + 1) * group)
        table = state.page_tables[self._pools.place(task.layer)[0]]
        caches, scales = self._pools.layer(task.layer), self._kv_scales(task.layer)
        for split in (split for split in self._splits(task) if split.part == part):
            heads_of_column = self._heads(split.column)[kv_head, : group + 2]
            rotated = self._rotate(task.layer, split.column, heads_of_column[:-1])
            seen = torch.arange(split.positions.start, split.positions.stop, device=table.device)
            place = table[split.column, seen // PAGE_TOKENS], kv_head, seen % PAGE_TOKENS
            if self._positions[split.column] in split.positions:
                new = rotated[-1], heads_of_column[-1]
                for cache, row, scale in zip(caches, new, scales, strict=True):
                    cache[place[0][-1], kv_head, place[2][-1]] = as_cached(row, cache.dtype, scale)
            keys, values = (caches[plane][place].float() * scales[plane] for plane in range(2))
            scores = rotated[:group].float() @ keys.T / math.sqrt(mixer.head_size)
            state.partials[part + split.column, heads] = scores.softmax(1) @ values
            state.lse[part + split.column, heads] = scores.logsumexp(1) / math.log(2)

    def combine(self, task: Task) -> None:
        mixer, state, splits = self._geometry.attention, self._state, self._splits(task)
        rows = slice(task.first * SLICE_VALUES, (task.first + task.tiles) * SLICE_VALUES)
        for column in self._positions:
            own = [split.part + column for split in splits if split.column == column]
            shares = (state.lse[own] * math.log(2)).softmax(0)
            merged = (shares[..., None] * state.partials[own]).sum(0)
            if mixer.gated:
                gates = self._heads(column)[:, mixer.query_heads // mixer.kv_heads + 2 :]
                merged *= gates.flatten(0, 1).float().sigmoid()
            self._attended(task.layer)[column, rows] = merged.flatten()[rows]

    def delta_net(self, task: Task) -> None:
        layers, heads = self._weights.layers, self._geometry.delta_net.value_heads
        weights = layers[task.layer].delta_net
        assert self._journals and weights
        place = sum(layer.delta_net is not None for layer in layers[: task.layer])
        items = [(column, head) for column in self._positions for head in range(heads)]
        first, end = (len(items) * part // task.parts for part in (task.first, task.first + 1))
        for column, head in items[first:end]:
            state = RecurrentHead(self._journals, place, column, head)
            state.commit(self._positions[column])
            output = state.step(weights, self._state.qkv[column], self._spec.norm_eps)
            self._attended(task.layer)[column].view(heads, -1)[head] = output

    def attention_out(self, task: Task) -> None:
        layer, rows = self._weights.layers[task.layer], _rows(task)
        self._residual[self._live, rows] += _linear(
            self._attended(task.layer)[self._live], layer.attention_out.pick(rows)
        )
        if layer.mlp_norm is not None:
            self._publish(task, layer.mlp_norm, task.layer)

    def gate_up(self, task: Task) -> None:
        self._activate(task, self._route(task))

    def shared_gate_up(self, task: Task) -> None:
        self._activate(task, [self._shared_expert(task)])

    def down(self, task: Task) -> None:
        for expert in self._route(task):
            self._add_expert(task, expert)
        self._publish_input(task, task.layer + 1)

    def shared_down(self, task: Task) -> None:
        self._add_expert(task, self._shared_expert(task))

    def head(self, task: Task) -> None:
        head = self._drafting.head if self._drafting else Matrix(self._weights.head)
        logits = self._project(head.pick(_rows(task))) * self._spec.logit_scale
        self._state.logits[self._live, _rows(task)] = logits

    def _activate(self, task: Task, experts: list[_UsedExpert]) -> None:
        width = self._spec.layers[task.layer].mlp.width
        units = len(experts) * width // TILE_ROWS
        first, end = (
            units * part // task.parts * TILE_ROWS for part in (task.first, task.first + 1)
        )
        for index in range(first // width, ceil_div(end, width)):
            expert = experts[index]
            rows = slice(max(first - index * width, 0), min(end - index * width, width))
            gate, up = (
                self._project(m.pick(rows), expert.columns) for m in expert.gate_up.halves()
            )
            output = self._activations(expert.place, width)
            output[expert.columns, rows] = (F.silu(gate) * up * expert.weights).to(output.dtype)

    def _add_expert(self, task: Task, expert: _UsedExpert) -> None:
        inputs = self._activations(expert.place, expert.down.shape[1])[expert.columns]
        rows = _rows(task)
        self._residual[expert.columns, rows] += _linear(inputs, expert.down.pick(rows))

    def _heads(self, column: int) -> Tensor:
        """The projection's output, as `[KV head, head, dim]`."""
        mixer = self._geometry.attention
        return self._state.qkv[column, : sum(mixer.projections)].view(
            mixer.kv_heads, -1, mixer.head_size
        )

    def _attended(self, layer: int) -> Tensor:
        width = self._spec.layers[layer].mixer.output_values
        return self._state.attended.flatten()[: MAX_COLUMNS * width].view(MAX_COLUMNS, width)

    def _recurrent_qkv(self, task: Task) -> None:
        layer, most = self._weights.layers[task.layer], self._geometry.recurrent_tiles[0]
        assert layer.delta_net
        if task.first in most:
            matrix = layer.qkv.pick(_rows(task))
        else:
            rows = _rows(task._replace(first=task.first - len(most)))
            matrix = Matrix(layer.delta_net.step_and_beta[rows])
        self._state.qkv[self._live, _rows(task)] = self._project(matrix).to(self._state.qkv.dtype)

    def _gains(self, norm: Tensor) -> Tensor:
        return norm.float() + self._spec.centred_norms

    def _rotate(self, layer: int, column: int, heads: Tensor) -> Tensor:
        """Takes the queries and the key of one KV head."""
        mixer, cos_sin = self._spec.layers[layer].mixer, None
        assert isinstance(mixer, Attention)
        if mixer.rope:
            frequencies = self._residual.new_tensor([mixer.rope.inverse_frequencies])
            cos_sin = rotation_of(self._positions[column] * frequencies, mixer.rope.gain)
        if (qk_norm := self._weights.layers[layer].qk_norm) is not None:
            qk_norm = self._gains(qk_norm)
        return norm_and_rotate(mixer, heads[None], len(heads) - 1, qk_norm, cos_sin)[0]

    def _kv_scales(self, layer: int) -> Tensor:
        scales = self._weights.layers[layer].kv_scales
        return (
            scales if self._geometry.fp8_kv and scales is not None else self._residual.new_ones(2)
        )

    def _publish_input(self, task: Task, layer: int) -> None:
        if layer == len(self._weights.layers):
            self._publish(task, self._weights.final_norm, None)
        else:
            parallel = self._spec.block == "parallel"
            self._publish(task, self._weights.layers[layer].norm, layer if parallel else None)

    def _publish(self, task: Task, norm: Tensor, routed_layer: int | None) -> None:
        state, rows, layers = self._state, _rows(task), self._weights.layers
        residual = self._residual[self._live, rows]
        normed = residual * self._gains(norm[rows])
        state.normed[self._live, rows] = normed.to(state.normed.dtype)
        owner = task.first // self._geometry.owned_tiles
        state.squares[self._live, owner] = residual.square().sum(1)
        if routed_layer is not None and (router := layers[routed_layer].router) is not None:
            if (shared_gate := layers[routed_layer].shared_gate) is not None:
                router = torch.cat([router, shared_gate])
            self._router_sums[routed_layer] += _linear(normed, Matrix(router[:, rows]))

    def _inverse_rms(self, columns: Tensor) -> Tensor:
        mean_square = self._state.squares[columns].sum(1, keepdim=True) / self._spec.hidden_size
        return (mean_square + self._spec.norm_eps).rsqrt()

    def _project(self, matrix: Matrix, columns: Tensor | None = None) -> Tensor:
        columns = self._live if columns is None else columns
        return _linear(self._state.normed[columns], matrix, self._inverse_rms(columns))

    def _activations(self, place: int, width: int) -> Tensor:
        size = MAX_COLUMNS * width
        return self._state.activations[place * size : (place + 1) * size].view(MAX_COLUMNS, width)

    def _route(self, task: Task) -> list[_UsedExpert]:
        layer, mlp = self._weights.layers[task.layer], self._spec.layers[task.layer].mlp
        if not isinstance(mlp, ExpertMlp):
            return [
                _UsedExpert(0, layer.gate_up, layer.down, self._live, self._residual.new_ones(1))
            ]
        logits = self._router_sums[task.layer, :, : mlp.experts]
        if self._allowed_experts is not None:
            logits = logits.where(self._allowed_experts[task.layer, self._live], -math.inf)
        chosen = logits.topk(mlp.top_k).indices
        scores = expert_scores(mlp, logits * self._inverse_rms(self._live), chosen)
        return [
            _UsedExpert(
                place,
                layer.gate_up[expert],
                layer.down[expert],
                self._live[(chosen == expert).any(1)],
                scores[chosen == expert][:, None],
            )
            for place, expert in enumerate(chosen.unique().tolist())
        ]

    def _shared_expert(self, task: Task) -> _UsedExpert:
        layer, place = self._weights.layers[task.layer], self._geometry.expert_count
        assert layer.shared_gate_up and layer.shared_down
        gates = self._router_sums[task.layer, :, place:] * self._inverse_rms(self._live)
        matrices = layer.shared_gate_up, layer.shared_down
        return _UsedExpert(place, *matrices, self._live, gates.sigmoid())

    def _splits(self, task: Task) -> list[_Split]:
        window, first = self._spec.layers[task.layer].mixer.window, self._spec.attention.first_key
        visible = [
            range(max(first, first_visible(position, window)), position + 1)
            for position in self._positions.values()
        ]
        counts = [keys[-1] // PAGE_TOKENS - keys[0] // PAGE_TOKENS + 1 for keys in visible]
        each = ceil_div(sum(counts), task.parts)
        splits = []
        for column, keys, count, end in zip(
            self._positions, visible, counts, accumulate(counts), strict=True
        ):
            shift = keys[0] // PAGE_TOKENS - (end - count)
            for index in range((end - count) // each, (end - 1) // each + 1):
                start, stop = ((part * each + shift) * PAGE_TOKENS for part in (index, index + 1))
                positions = range(max(start, keys.start), min(stop, keys.stop))
                splits.append(_Split(index, column, positions))
        return splits


def _rows(task: Task) -> slice:
    return slice(task.first * TILE_ROWS, (task.first + task.tiles) * TILE_ROWS)


def _linear(inputs: Tensor, matrix: Matrix, scale: Tensor | float = 1) -> Tensor:
    sums = F.linear(inputs.float(), matrix.dequantised()) * scale
    return sums + matrix.bias.T if isinstance(matrix, Biased) else sums
