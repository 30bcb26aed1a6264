"""A model with random weights and random KV, and what transformers computes from the same."""

import copy
import importlib
from dataclasses import replace

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from mk_runtime.megakernel.geometry import Geometry
from mk_runtime.megakernel.tools.synthetic import make_contexts, pages_needed, random_pools
from mk_runtime.models.config import spec_from_config
from mk_runtime.models.dummy import dummy_weights
from mk_runtime.models.loader.tensor_names import named_places
from mk_runtime.models.quantization.fp8_rows import FP8
from mk_runtime.sizes import PAGE_TOKENS
from support.paged import BLOCK_SCHEME, NORTH, fp8_scheme, real_config

# cuDNN would compile its attention anew for every length.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
FIVE_LAYERS = NORTH | {"num_hidden_layers": 5, "layer_types": NORTH["layer_types"][:5]}
# No size divides evenly, and the window ends in the middle of a page.
SMALL = FIVE_LAYERS | {
    "vocab_size": 1000,
    "eos_token_id": 3,
    "hidden_size": 320,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "prefix_dense_intermediate_size": 1152,
    "intermediate_size": 192,
    "num_experts": 40,
    "num_experts_per_tok": 3,
    "sliding_window": 150,
    "logit_scale": 0.5,
}
# Every feature that North lacks, in sizes that divide unevenly.
SMALL_SEQUENTIAL = real_config("qwen3-30b-a3b") | {
    "num_hidden_layers": 3,
    "mlp_only_layers": [0],
    "vocab_size": 1000,
    "bos_token_id": 2,
    "eos_token_id": 3,
    "hidden_size": 384,
    "num_attention_heads": 10,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "intermediate_size": 1152,
    "moe_intermediate_size": 128,
    "num_experts": 40,
    "num_experts_per_tok": 3,
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256},
    "quantization_config": fp8_scheme(ignore=["lm_head", "re:model.layers.1.*down_proj"]),
}
SMOLLM2 = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
SMOLLM2 |= {
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
OTHERS = {
    "north-fp8": FIVE_LAYERS | {"quantization_config": fp8_scheme()},
    "qwen3-30b-a3b": real_config("qwen3-30b-a3b") | {"num_hidden_layers": 3},
    "qwen3-8b": real_config("qwen3-8b") | {"num_hidden_layers": 3},
    "llama-3.2-1b": real_config("llama-3.2-1b") | {"num_hidden_layers": 3},
    "smollm2": real_config("llama-3.2-1b") | SMOLLM2 | {"num_hidden_layers": 3},
    "small-sequential": SMALL_SEQUENTIAL,
}


def hybrid(name, kinds, **changes):
    """The text model of a hybrid, with a layer for each letter: `f`ull or `l`inear attention."""
    text = real_config(name)["text_config"]
    family = "Qwen3_5Moe" if "num_experts" in text else "Qwen3_5"
    layers = [{"f": "full_attention", "l": "linear_attention"}[kind] for kind in kinds]
    depth = {"num_hidden_layers": len(layers), "layer_types": layers}
    small = {"vocab_size": 1000, "bos_token_id": 2, "eos_token_id": 3}
    return text | {"architectures": [f"{family}ForCausalLM"]} | depth | small | changes


# Seven query heads share a KV head. The mixers' outputs differ in width.
SMALL_HYBRID = hybrid("qwen3.8-27b", "lfl", hidden_size=192, intermediate_size=128) | {
    "num_attention_heads": 7,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
# Chunks of one, four, five and six lines. An owner's rows cross the edge of a block.
SMALL_HYBRID_FP8 = hybrid("qwen3.6-35b-a3b", "fl", hidden_size=640, num_experts=32) | {
    "num_attention_heads": 6,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "quantization_config": BLOCK_SCHEME | {"ignored_layers": ["layers.1.mlp.shared_expert"]},
}
OTHERS |= {
    "qwen3-30b-a3b-fp8": OTHERS["qwen3-30b-a3b"] | {"quantization_config": BLOCK_SCHEME},
    "qwen3.8-27b-fp8": hybrid("qwen3.8-27b", "llfl", quantization_config=BLOCK_SCHEME),
    "qwen3.6-35b-a3b-fp8": hybrid("qwen3.6-35b-a3b", "llfl", quantization_config=BLOCK_SCHEME),
}


def vary_block_scales(weights):
    """Random weights give all blocks nearly the same scale, which would hide a wrong index."""
    seeded = torch.Generator(weights.head.device).manual_seed(0)
    for matrix in (each for layer in weights.layers for each in layer.matrices):
        if matrix.format.scale_block:
            matrix.scales.mul_(torch.empty_like(matrix.scales).uniform_(0.4, 1.5, generator=seeded))


def with_kv_scales(weights):
    """Each layer has its own, and the first has none. Only an FP8 cache may use them."""
    first, *others = weights.layers
    scales = torch.tensor([[0.5 + 0.1 * i, 1.7 - 0.2 * i] for i in range(len(others))])
    scaled = (
        replace(layer, kv_scales=own)
        for layer, own in zip(others, scales.to(weights.head.device), strict=True)
    )
    return replace(weights, layers=(first, *scaled))


class Rig:
    """Sequences of the given lengths, each with `steps` more tokens to be fed in."""

    def __init__(self, config, lengths, steps, dtype=torch.bfloat16, device="cuda:0", fp8_kv=False):
        self.config, self.spec, self.device = config, spec_from_config(config), torch.device(device)
        self.geometry = Geometry(self.spec, sms=132, fp8_kv=fp8_kv)
        self.weights = with_kv_scales(dummy_weights(self.spec, dtype, self.device))
        vary_block_scales(self.weights)
        pages = pages_needed(self.spec, lengths, steps)
        self.pools = random_pools(self.spec, pages, FP8 if fp8_kv else dtype, self.device)
        self.contexts = make_contexts(self.pools, lengths, steps)
        self.max_context = max(lengths) + steps
        seeded = torch.Generator().manual_seed(0)
        tokens = torch.randint(self.spec.vocab_size, (len(lengths), steps), generator=seeded)
        self.tokens = tokens.to(self.device)
        self._models = {}
        if states := self.pools.states:
            states.tensor[:, :, [each.slot for each in self.contexts if each.length == 0]] = 0
            self._first_states = states.tensor.clone()
        self.forget_new_tokens()

    def forget_new_tokens(self, sequences=None):
        """Poisons every KV row that a step has no business reading before it has written it."""
        if self.pools.states:
            self.pools.states.tensor.copy_(self._first_states)
        for group, pool in enumerate(self.pools.tensors):
            pool = pool.view(torch.int8)  # All ones are a NaN in every format.
            pool[:, :, 0] = -1
            for index in range(len(self.contexts)) if sequences is None else sequences:
                context = self.contexts[index]
                page, offset = divmod(context.length, PAGE_TOKENS)
                pool[:, :, context.pages[group][page], :, offset:] = -1
                pool[:, :, context.pages[group][page + 1 :]] = -1

    def cached(self, sequence, layer):
        """A sequence's keys and values, each `[1, head, token, dim]` in float32."""
        pages = self.contexts[sequence].pages[self.pools.place(layer)[0]]
        scales = self.weights.layers[layer].kv_scales if self.geometry.fp8_kv else None
        planes = torch.stack([plane[pages].float() for plane in self.pools.layer(layer)])
        if scales is not None:
            planes *= scales.view(2, 1, 1, 1, 1)
        # Released pages are NaN, which a mask would not hide.
        return planes.nan_to_num_().transpose(1, 2).flatten(2, 3)[:, None]

    @torch.no_grad()
    def transformers(self, sequence, dtype, forced=None, stored=0):
        """Logits `[step, vocabulary]` and router logits `[step, layer, expert]` of a sequence.

        The first `stored` steps attend to the keys and values that the pools now hold for them,
        which must be transformers' own but for FP8's rounding.
        """
        from transformers import DynamicCache

        model, context, cache = self._model(dtype), self.contexts[sequence], DynamicCache()
        if self.pools.states:
            cache = self._cache_with_states(model.config, context.slot, dtype)
        append, rounded = cache.update, {}
        for index in sorted(index for group in self.pools.groups for index in group.layers):
            planes = self.cached(sequence, index)
            append(*planes[..., : context.length, :].to(dtype), index)
            rounded[index] = planes[..., context.length : context.length + stored, :].clone()

        def append_rounded(keys, values, index, *_):
            own = torch.stack([keys, values])
            assert (relative_errors(rounded[index], own[..., :stored, :]) < 0.07).all()
            own[..., :stored, :] = rounded[index]
            return append(*own, index)

        cache.update = append_rounded
        tokens = self.tokens[sequence]
        shape = len(tokens), len(self.spec.layers), self.geometry.expert_count
        router_logits = torch.zeros(shape, device=self.device)

        def route(index):
            def hook(module, inputs, output):
                logits, _, chosen = output
                router_logits[:, index] = logits
                chosen = chosen if forced is None else forced[:, index]
                own = logits.gather(1, chosen)
                north = self.config["model_type"] == "cohere2_moe"
                return logits, own.sigmoid() if north else own.softmax(1), chosen

            return model.model.layers[index].mlp.gate.register_forward_hook(hook)

        hooks = [
            route(i) for i, layer in enumerate(self.weights.layers) if layer.router is not None
        ]
        with sdpa_kernel(WITHOUT_CUDNN):
            logits = model(tokens[None], past_key_values=cache).logits[0].float()
        for hook in hooks:
            hook.remove()
        return logits, router_logits

    def _cache_with_states(self, config, slot, dtype):
        from transformers import DynamicCache

        cache, mixer = DynamicCache(config=config), self.spec.delta_net
        layers = (i for i, layer in enumerate(self.weights.layers) if layer.delta_net)
        for index, state in zip(layers, self._first_states[:, 0, slot], strict=True):
            matrices, tail = state.tensor_split([mixer.output_values * mixer.key_size])
            tail = torch.nn.functional.pad(tail.view(-1, mixer.channels).T, (1, 0))
            cache.update_conv_state(tail[None].to(dtype), index)
            cache.update_recurrent_state(matrices.view(1, -1, 128, 128).mT.contiguous(), index)
        return cache

    def drop_models(self):
        self._models.clear()
        torch.cuda.empty_cache()

    def _model(self, dtype):
        if dtype not in self._models:
            # By their own names, since SGLang replaces the classes that AutoConfig would find.
            name = self.config["model_type"].removesuffix("_text")
            family = importlib.import_module(f"transformers.models.{name}")
            model_class = getattr(family, self.config["architectures"][0])
            values = {k: v for k, v in self.config.items() if k != "quantization_config"}
            experts = "grouped_mm" if self.geometry.experts else "eager"
            config = model_class.config_class(
                **copy.deepcopy(values), experts_implementation=experts
            )
            with torch.device("meta"):
                model = model_class(config)
            places = named_places(self.spec, self.weights, set(model.state_dict()))
            state = {
                name: place.dequantised().to(dtype)
                for name, place in places.items()
                if not name.endswith("_scale")
            }
            state.setdefault("lm_head.weight", state["model.embed_tokens.weight"])
            model.load_state_dict(state, assign=True)
            model.model.rotary_emb = type(model.model.rotary_emb)(config).to(self.device)
            self._models[dtype] = model.eval()
        return self._models[dtype]


def relative_errors(actual, expected):
    """One for each row."""
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
