"""Which models and cards the megakernel can run."""

from dataclasses import replace
from typing import Any

import torch

from mk_runtime.megakernel.geometry import CONV_WIDTH, MAX_TILES, STATE_SIZE, TILE_ROWS, Geometry
from mk_runtime.models.spec import ExpertMlp, ModelSpec


def device_geometry(spec: ModelSpec, device: torch.device) -> Geometry:
    card: Any = torch.cuda.get_device_properties(device)
    return Geometry(spec, card.multi_processor_count, card.shared_memory_per_block_optin)


def why_unsupported(
    spec: ModelSpec, dtype: torch.dtype, device: torch.device, is_drafter: bool = False
) -> str | None:
    """A clause that names the obstacle, or None."""
    if device.type != "cuda":
        return "it needs a Hopper GPU, and the device is the CPU"
    if torch.cuda.get_device_capability(device) != (9, 0):
        return f"it needs a Hopper GPU, and the device is {torch.cuda.get_device_name(device)}"
    if dtype != torch.bfloat16:
        return f"it needs bfloat16, and the weights are {str(dtype).removeprefix('torch.')}"
    return why_shape_unsupported(replace(device_geometry(spec, device), is_drafter=is_drafter))


def why_shape_unsupported(geometry: Geometry) -> str | None:
    spec, mixer = geometry.spec, geometry.attention
    recurrent = geometry.delta_net
    mlps = {layer.mlp for layer in spec.layers}
    routers = [mlp for mlp in mlps if isinstance(mlp, ExpertMlp)]
    heights = [spec.vocab_size, *(mlp.experts for mlp in routers)]
    missing = {
        f"heads of size {mixer.head_size}": mixer.head_size not in (64, 128, 256),
        "more than 8 query heads a KV head": mixer.query_heads > 8 * mixer.kv_heads,
        f"Gated DeltaNet with keys or values of another size than {STATE_SIZE}": (
            not recurrent.key_size == recurrent.value_size == STATE_SIZE
        ),
        f"a convolution over {recurrent.conv_width} tokens": recurrent.conv_width != CONV_WIDTH,
        "Gated DeltaNet whose value heads are more than 64, or no multiple of 4": (
            spec.delta_net is not None and recurrent.value_heads not in range(4, 65, 4)
        ),
        "softmax routing that is not renormalised": any(
            mlp.scoring == "softmax" and not mlp.renormalise for mlp in routers
        ),
        "expert layers that differ from each other": len(routers) > 1,
        "a shared expert that is wider or narrower than the others": any(
            mlp.shared_width not in (0, mlp.width) for mlp in routers
        ),
        "more than 256 experts, or more than 32 a token": (
            geometry.expert_count > 256 or geometry.top_k > 32
        ),
        "a hidden size or MLP width that is no multiple of 64, or of 128 in FP8": any(
            rows.depth % rows.line_values for rows in geometry.row_formats
        ),
        f"a vocabulary or expert count that is no multiple of {TILE_ROWS}": any(
            height % TILE_ROWS for height in heights
        ),
        f"a hidden size of {spec.hidden_size} on {geometry.sms} SMs": (
            geometry.owned_tiles > MAX_TILES
        ),
    }
    return next((f"it does not run {what}" for what, found in missing.items() if found), None)
