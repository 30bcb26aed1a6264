"""North at other sizes, and sequences on shuffled pages."""

import json
import random
from pathlib import Path

import torch

from mk_runtime.cache.pools import KvPools
from mk_runtime.cache.states import SequenceState
from mk_runtime.forward.batch import Chunk, first_visible
from mk_runtime.models.config import spec_from_config
from mk_runtime.models.weights import Matrix
from mk_runtime.sizes import PAGE_TOKENS, pages_for


def real_config(name):
    return json.loads((Path(__file__).parents[1] / "data" / f"{name}.json").read_text())


NORTH = real_config("north-mini-code")
BLOCK_SCHEME = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}


def fp8_scheme(ignore=("lm_head", "re:.*self_attn.*", r"re:.*mlp\.gate$")):
    floats = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": floats | {"strategy": "channel", "dynamic": False},
        "input_activations": floats | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "ignore": list(ignore),
        "config_groups": {"group_0": group},
    }


def north_spec(layers=49, **overrides):
    depth = {"num_hidden_layers": layers, "layer_types": NORTH["layer_types"][:layers]}
    return spec_from_config(NORTH | depth | overrides)


def all_tensors(weights):
    parts = (each for layer in weights.layers for each in vars(layer).values())
    layers = [tensor for each in parts if each is not None for tensor in _tensors_of(each)]
    return [weights.embedding, *layers, weights.final_norm, weights.head]


def _tensors_of(part):
    if isinstance(part, torch.Tensor):
        return [part]
    return (part.tensors if isinstance(part, Matrix) else vars(part)).values()


def random_tokens(spec, lengths, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(spec.vocab_size), k=length) for length in lengths]


class PagedSequences:
    """The pools start as NaN, so that reading any slot that was not written spoils the result."""

    def __init__(self, spec, lengths, dtype=torch.float32, device="cpu"):
        counts = [pages_for(length) for length in lengths]
        total = sum(counts)
        pages = [total + 1, total + 1, 2 * len(lengths) + 1]  # Half of the slots are spare.
        self.pools = KvPools.allocate(spec, pages, dtype, torch.device(device))
        self.states = [SequenceState(slot) for slot in range(len(lengths), 0, -1)]
        for pool in *self.pools.tensors, *([self.pools.states.tensor] if self.pools.states else []):
            pool.fill_(torch.nan)
        free = [iter(random.Random(seed).sample(range(1, total + 1), total)) for seed in (0, 1)]
        self.tables = [[[next(pages) for _ in range(count)] for pages in free] for count in counts]

    def chunk(self, sequence, tokens, start):
        """With the pages behind the window released, as the scheduler would leave them."""
        full, sliding = self.tables[sequence]
        released = first_visible(start, self.pools.spec.window) // PAGE_TOKENS
        return Chunk(
            tokens, start, [full, [0] * released + sliding[released:]], state=self.states[sequence]
        )
