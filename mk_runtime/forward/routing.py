"""Which experts each token goes to, and with what weight."""

from dataclasses import dataclass, field
from types import ModuleType

from torch import Tensor

from mk_runtime.forward.ops.plain_ops import expert_scores
from mk_runtime.models.spec import ExpertMlp


@dataclass(frozen=True)
class Routing:
    """Records one pass's routing by layer index, and overrides it in the `forced` layers.

    In BF16, near-ties flip experts, so two implementations compare only under equal routing.
    The last layer routes only the chunks' `output_rows`.
    """

    forced: dict[int, Tensor] = field(default_factory=dict)
    """Distinct expert ids, `[token, top_k]`. Their weights still come from this pass's router."""
    chosen: dict[int, Tensor] = field(default_factory=dict)
    logits: dict[int, Tensor] = field(default_factory=dict)


def route(
    ops: ModuleType, mlp: ExpertMlp, logits: Tensor, layer: int, routing: Routing | None
) -> tuple[Tensor, Tensor]:
    """The chosen experts and their weights, each `[token, top_k]`."""
    if routing is not None and layer in routing.forced:
        chosen = routing.forced[layer].to(logits.device).int().contiguous()
        scores = expert_scores(mlp, logits, chosen)
    else:
        chosen, scores = ops.choose_experts(mlp, logits)
    if routing is not None:
        routing.chosen[layer], routing.logits[layer] = chosen.long(), logits
    return chosen, scores
