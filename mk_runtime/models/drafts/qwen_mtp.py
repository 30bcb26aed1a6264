"""The MTP layer that Qwen's hybrids have in their own checkpoint. It imports no torch."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from mk_frontend.options import Options
from mk_runtime.errors import StartupError
from mk_runtime.models.config import language_model_fields
from mk_runtime.models.loader.shards import tensor_names
from mk_runtime.models.quantization.modules import modules_of, spellings
from mk_runtime.models.spec import Attention, LayerSpec, ModelSpec, WeightFormat

FAMILY = "qwen_mtp"
PREFIX = "mtp."
LAYER = f"{PREFIX}layers.0."


def read_mtp_spec(options: Options, target: ModelSpec) -> ModelSpec | None:
    """None if the model has no such layer and the flags do not ask for it.

    The tensors decide, since transformers drops them when it saves a model, but keeps the config.
    """
    folder = Path(options.model_path)
    if target.delta_net:
        config = language_model_fields(folder, options.json_model_override_args)
        tensors = {name for name in tensor_names(folder) if name.startswith(PREFIX)}
        if tensors or (options.load_format == "dummy" and config.get("mtp_num_hidden_layers")):
            config.require(mtp_num_hidden_layers=1, mtp_use_dedicated_embeddings=False)
            return describe(target, tensors)
    if options.speculative_algorithm == "EAGLE":
        raise StartupError(
            "--speculative-algorithm EAGLE or NEXTN needs --speculative-draft-model-path, since "
            f"{folder} has no MTP layer of Qwen's format."
        )
    return None


def describe(target: ModelSpec, tensors: Collection[str] = ()) -> ModelSpec:
    """One more of the target's attention layers. `tensors` are its names, if they are known."""
    layer = next(each for each in reversed(target.layers) if isinstance(each.mixer, Attention))
    layer = replace(layer, mixer=replace(target.attention, first_key=1))
    if tensors and target.quantization == "stored":
        layer = replace(layer, formats=_stored_formats(layer, target, tensors))
    return replace(
        target,
        family=FAMILY,
        layers=(layer,),
        tied_head=True,
        has_kv_scales=f"{LAYER}self_attn.k_scale" in tensors,
    )


def _stored_formats(
    layer: LayerSpec, target: ModelSpec, tensors: Collection[str]
) -> dict[str, WeightFormat]:
    """A matrix with scales has the target's format. Many quantisers leave this layer as it was."""
    scaled = {
        name.removeprefix(LAYER).rpartition("_scale")[0].removesuffix(".weight")
        for name in tensors
        if name.endswith(("_scale", "_scale_inv"))
    }
    fp8 = next((format for each in target.layers for format in each.formats.values()), None)
    modules = modules_of(layer)
    return {name: fp8 for name in modules if fp8 and spellings(modules[name][0]) & scaled}
