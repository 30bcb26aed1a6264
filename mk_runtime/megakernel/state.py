"""The memory that a step reads and writes, apart from weights and KV."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mk_runtime.megakernel.geometry import Geometry
from mk_runtime.models.spec import ExpertMlp
from mk_runtime.sizes import MAX_CACHE_GROUPS, MAX_COLUMNS, pages_for


@dataclass(frozen=True)
class StepState:
    """Every layer reuses the scratch buffers, which keeps them in L2."""

    tokens: Tensor
    positions: Tensor
    """Where each column's token stands, or -1 for a column that is not in use."""
    page_tables: Tensor
    """`[cache group, column, page]`"""
    logits: Tensor
    chosen_experts: Tensor
    """`[layer, column, k]` of the last step."""
    expert_usage: Tensor
    """For each number of live columns: the expert layers run, and the experts that they read."""

    normed: Tensor
    squares: Tensor
    qkv: Tensor
    partials: Tensor
    lse: Tensor
    """The log-sum-exp of each partial's scores, in base 2."""
    attended: Tensor
    """A layer whose mixer has fewer outputs puts its columns closer together."""
    activations: Tensor
    """`[used expert, column, width]`, flat because the width differs between layers."""
    inputs: Tensor
    """A draft model's, in place of `tokens`: an embedding and a hidden state for each column."""

    @staticmethod
    def allocate(
        geometry: Geometry, max_context: int, dtype: torch.dtype, device: torch.device
    ) -> "StepState":
        spec, mixer, columns = geometry.spec, geometry.attention, MAX_COLUMNS

        def zeros(kind: torch.dtype, *shape: int) -> Tensor:
            return torch.zeros(shape, dtype=kind, device=device)

        partials = (geometry.positions * geometry.partials_per_position, mixer.query_heads)
        mlp_rows = max(
            mlp.width * (geometry.router_rows if isinstance(mlp, ExpertMlp) else 1)
            for mlp in (layer.mlp for layer in spec.layers)
        )
        return StepState(
            tokens=zeros(torch.int32, columns),
            positions=zeros(torch.int32, columns) - 1,
            page_tables=zeros(torch.int32, MAX_CACHE_GROUPS, columns, pages_for(max_context)),
            logits=zeros(torch.float32, columns, spec.vocab_size),
            chosen_experts=zeros(torch.int32, len(spec.layers), columns, geometry.top_k),
            expert_usage=zeros(torch.int64, columns + 1, 2),
            normed=zeros(dtype, columns, spec.hidden_size),
            squares=zeros(torch.float32, columns, geometry.squares_stride),
            qkv=zeros(dtype, columns, geometry.qkv_rows),
            partials=zeros(torch.float32, *partials, mixer.head_size),
            lse=zeros(torch.float32, *partials),
            attended=zeros(dtype, columns, max(layer.mixer.output_values for layer in spec.layers)),
            activations=zeros(dtype, mlp_rows * columns),
            inputs=zeros(dtype, columns * geometry.is_drafter, 2 * spec.hidden_size),
        )
