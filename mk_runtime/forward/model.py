"""The layer-by-layer forward pass: every prefill, and decoding where the megakernel cannot."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from mk_runtime.cache.pools import KvPools
from mk_runtime.cache.states import SequenceState
from mk_runtime.forward import batch
from mk_runtime.forward.backends import choose_attention, choose_delta_net_ops, choose_ops
from mk_runtime.forward.batch import Chunk
from mk_runtime.forward.delta_net.layers import DeltaNetLayers
from mk_runtime.forward.memory import activation_bytes
from mk_runtime.forward.ops.activations import Activations
from mk_runtime.forward.ops.plain_ops import rotation_of
from mk_runtime.forward.routing import Routing, route
from mk_runtime.models.spec import Attention, ExpertMlp, ModelSpec, Rope
from mk_runtime.models.weights import LayerWeights, Matrix, Weights
from mk_runtime.sampling.logprobs import LOGIT_ROWS
from mk_runtime.sizes import PAGE_TOKENS, pages_for

__all__ = ["Chunk", "Forward", "Routing", "activation_bytes"]

_NEXT_SIZE = 0.97


class Forward:
    def __init__(
        self, spec: ModelSpec, weights: Weights, pools: KvPools, *, plain: bool = False
    ) -> None:
        """`plain` keeps to plain PyTorch even where faster kernels would run."""
        self.spec = spec
        self.device = weights.embedding.device
        mixers = dict(enumerate(layer.mixer for layer in spec.layers))
        self._mixers = {i: each for i, each in mixers.items() if isinstance(each, Attention)}
        self._kv = {index: pools.layer(index) for index in self._mixers}
        self._middle_layer = pools.middle_layer
        self._groups = {index: pools.place(index)[0] for index in self._mixers}
        self._frequencies = {
            rope: torch.tensor(rope.inverse_frequencies, dtype=torch.float32, device=self.device)
            for rope in {layer.mixer.rope for layer in spec.layers}
            if rope
        }
        dtype = weights.embedding.dtype
        self._ops = choose_ops(spec, dtype, self.device, plain)
        self._given_weights = weights
        self._weights: Weights = self._ops.prepared(weights)
        self._attention = choose_attention(pools.groups, dtype, self.device, plain)
        self._kv_scales = {
            index: weights.layers[index].kv_scales if pools.groups[group].is_fp8 else None
            for index, group in self._groups.items()
        }
        self._qk_norms = [
            each.float() + 1 if spec.centred_norms and each is not None else each
            for each in (layer.qk_norm for layer in weights.layers)
        ]
        self._delta_net = None
        if pools.states:
            ops = choose_delta_net_ops(pools.states.mixer, dtype, self.device, plain)
            self._delta_net = DeltaNetLayers(spec, pools.states, dtype, ops)

    def with_unrounded_inputs(self) -> "Forward":
        """Widens matrices with block scales, as the megakernel does. That is much slower."""
        other = copy(self)
        other._weights = self._given_weights
        return other

    @torch.no_grad()
    def hidden(
        self,
        chunks: Sequence[Chunk],
        routing: Routing | None = None,
        inputs: Tensor | None = None,
        halfway: Callable[[], None] | None = None,
        kv_only: bool = False,
    ) -> Tensor:
        """Write the chunks' KV, and return the head's input for their `output_rows` in order.

        `inputs` take the place of the tokens' embeddings, and are overwritten. `halfway` is called
        before the KV of the pools' `middle_layer`, or of a later one, is touched. With `kv_only`,
        the pass ends once the last layer has its KV, and returns no rows.
        """
        layers = self._weights.layers
        if len(layers) > 1 or not kv_only:
            for attention in self._attention.values():
                attention.plan(chunks)
        if self._delta_net:
            self._delta_net.plan(chunks)
        slots = {group: batch.kv_slots(chunks, group, self.device) for group in self._attention}
        positions = batch.positions(chunks, self.device)[:, None].float()
        rotations = {
            r: rotation_of(positions * each, r.gain) for r, each in self._frequencies.items()
        }

        if (residual := inputs) is None:
            residual = F.embedding(batch.token_ids(chunks, self.device), self._weights.embedding)
        drops_rows = sum(chunk.output_rows for chunk in chunks) < len(residual)
        for index, layer in enumerate(layers):
            if halfway and index == self._middle_layer:
                halfway()
            normed = self._ops.norm(self.spec, residual, layer.norm, layer.qkv)
            gates: Tensor | None
            if (group := self._groups.get(index)) is None:
                assert self._delta_net
                heads, gates = self._delta_net(index, layer, normed)
            else:
                heads, gates = self._store_kv(index, normed, rotations, slots[group])
            if kv_only and layer is layers[-1]:
                return residual[:0]
            if drops_rows and layer is layers[-1]:
                tails, rows = batch.outputs(chunks, self.device)
                if group is not None:
                    self._attention[group].plan(tails)
                residual, normed = residual[rows], Activations(normed.rows[rows])
                heads, gates = heads[rows], None if gates is None else gates[rows]
            if group is not None:
                heads = self._attend(index, heads)
            self._add_heads(layer, residual, heads, gates)
            del heads, gates  # The MLP gets their memory.
            if layer.mlp_norm is not None:
                normed = self._ops.norm(self.spec, residual, layer.mlp_norm, layer.gate_up)
            self._add_mlp(index, residual, normed, routing)
        return self.norm(residual, self._weights.final_norm)

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 `[row, vocabulary]`."""
        logits = _float32_linear(hidden, self._weights.head)
        return logits if self.spec.logit_scale == 1 else logits.mul_(self.spec.logit_scale)

    def all_logits(self, chunks: Sequence[Chunk], routing: Routing | None = None) -> Tensor:
        """The logits that follow each of the chunks' `output_rows`."""
        return self.logits(self.hidden(chunks, routing))

    def norm(self, rows: Tensor, weight: Tensor) -> Tensor:
        normed: Activations = self._ops.norm(self.spec, rows.contiguous(), weight)
        return normed.rows

    def warm_up(self, most_tokens: int = PAGE_TOKENS) -> None:
        """Compile or load the kernels for batches up to this size. Leaves the pools unchanged."""
        on_gpu = self.device.type == "cuda"
        for group, attention in self._attention.items():
            attention.warm_up(*next(self._kv[i] for i in self._kv if self._groups[i] == group))
        for tokens in (1, batch.FEW_TOKENS, batch.FEW_TOKENS + 1) if on_gpu else (1,):
            pages = [[0] * pages_for(tokens)] * (max(self._groups.values()) + 1)
            self.all_logits([Chunk([0] * tokens, 0, pages, only_last=True, state=SequenceState())])
        for keys, values in self._kv.values():
            keys[:1].zero_()
            values[:1].zero_()
        if on_gpu:
            self._load_products(most_tokens)

    def _load_products(self, most_tokens: int) -> None:
        """cuBLAS picks a kernel by the number of rows, and loading one takes milliseconds."""
        layers = self._weights.layers
        inputs = _one_a_shape(
            m for each in layers for m in (each.qkv, each.gate_up, each.shared_gate_up)
        )
        inputs += _one_a_shape(Matrix(e.shared_gate) for e in layers if e.shared_gate is not None)
        inputs += _one_a_shape(Matrix(e.delta_net.step_and_beta) for e in layers if e.delta_net)
        added = _one_a_shape(
            m for each in layers for m in (each.attention_out, each.down, each.shared_down)
        )
        routers = _one_a_shape(Matrix(each.router) for each in layers if each.router is not None)
        tokens = most_tokens  # Largest first, so that the others reuse its memory.
        while tokens > 0:
            rows = self._weights.embedding.new_zeros(tokens, self.spec.hidden_size)
            for matrix in inputs:
                matrix.linear(rows)
            for matrix in added:
                matrix.add_linear(rows, rows.new_zeros(tokens, matrix.shape[1]))
            for matrix in routers:
                _float32_linear(rows, matrix.values)
            if tokens <= LOGIT_ROWS:
                self.logits(rows)
            tokens = int(tokens * _NEXT_SIZE)

    def _store_kv(
        self, index: int, normed: Activations, rotations: dict[Rope, Tensor], slots: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the queries and any gates, both `[token, head, dim]`."""
        mixer, qk_norm = self._mixers[index], self._qk_norms[index]
        qkv = normed.times(self._weights.layers[index].qkv)
        cos_sin = rotations[mixer.rope] if mixer.rope else None
        queries: Tensor = self._ops.rotate_and_store(
            mixer, qkv, qk_norm, cos_sin, self._kv_scales[index], slots, *self._kv[index]
        )
        if not mixer.gated:
            return queries, None
        return queries, qkv.unflatten(1, (-1, mixer.head_size))[:, 1 : 2 * mixer.query_heads : 2]

    def _attend(self, index: int, queries: Tensor) -> Tensor:
        attention, kv = self._attention[self._groups[index]], self._kv[index]
        if (scales := self._kv_scales[index]) is None:
            return attention(queries, *kv)
        return attention(queries.mul_(scales[0]), *kv).mul_(scales[1])

    def _add_heads(
        self, layer: LayerWeights, residual: Tensor, heads: Tensor, gates: Tensor | None
    ) -> None:
        out, head_norm = layer.attention_out, layer.delta_net and layer.delta_net.head_norm
        if gates is None:
            out.add_linear(residual, heads.flatten(1))
        else:
            gated = self._ops.gate_heads(heads, gates, head_norm, self.spec.norm_eps, out)
            out.add_linear(residual, gated)

    def _add_mlp(
        self, index: int, residual: Tensor, normed: Activations, routing: Routing | None
    ) -> None:
        mlp, layer = self.spec.layers[index].mlp, self._weights.layers[index]
        if isinstance(mlp, ExpertMlp):
            assert layer.router is not None
            logits = _float32_linear(normed.rows, layer.router)
            chosen, scores = route(self._ops, mlp, logits, index, routing)
            self._ops.add_experts(residual, normed, layer, chosen, scores)
            if layer.shared_gate is not None:
                assert layer.shared_gate_up and layer.shared_down
                gates, down = F.linear(normed.rows, layer.shared_gate), layer.shared_down
                inner = self._ops.swiglu(normed.times(layer.shared_gate_up), down, gates)
                down.add_linear(residual, inner)
        else:
            inner = self._ops.swiglu(normed.times(layer.gate_up), layer.down)
            layer.down.add_linear(residual, inner)


def _one_a_shape(matrices: Iterable[Matrix | None]) -> list[Matrix]:
    """Leaves out the experts, which have a third axis."""
    return [*{(m.shape, m.values.dtype): m for m in matrices if m and len(m.shape) == 2}.values()]


@cache
def _has_native_bf16() -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False)


def _float32_linear(rows: Tensor, matrix: Tensor) -> Tensor:
    """Rounding logits to 16 bits would make ties, so keep the accumulator where torch can."""
    if rows.is_cuda and rows.dtype != torch.float32 and _has_native_bf16():
        return torch.mm(rows, matrix.T, out_dtype=torch.float32)
    return F.linear(rows, matrix).float()
