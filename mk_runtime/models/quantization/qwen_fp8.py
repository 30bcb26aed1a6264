"""Which matrices are FP8 under `quant_method: fp8`, the format of Qwen's releases."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace

from mk_runtime.models.fields import Fields
from mk_runtime.models.quantization.modules import modules_of, spellings
from mk_runtime.models.spec import LayerSpec, ModelSpec, WeightFormat

BLOCK = 128
FP8_BLOCKS = WeightFormat("fp8_blocks", value_bytes=1, scale_block=BLOCK)
_IN_A_LAYER = re.compile(r"(?:model\.)?(?:language_model\.)?(?:model\.)?layers\.(\d{1,9})\b\.?(.*)")


def as_stored(spec: ModelSpec, scheme: Fields, tensors: Collection[str]) -> ModelSpec:
    """`tensors` are the checkpoint's names, if they are known.

    They decide, since quantisers spell the list of unconverted modules in many ways.
    """
    scheme.choice("weight_block_size", [[BLOCK, BLOCK]])
    scheme.require(activation_scheme="dynamic", fmt="e4m3", scale_fmt="float")
    kept = _by_layer(
        name
        for field in ("modules_to_not_convert", "ignored_layers")
        for name in scheme.list_of(field, str)
    )
    scaled = _by_layer(
        name.removesuffix("_scale_inv").removesuffix(".weight")
        for name in tensors
        if name.endswith("_scale_inv")
    )

    def is_fp8(index: int, modules: list[str]) -> bool:
        if scaled:
            return any(spellings(module) & scaled.get(index, set()) for module in modules)
        return not all(spellings(module) & kept.get(index, set()) for module in modules)

    def with_formats(index: int, layer: LayerSpec) -> LayerSpec:
        formats, shapes = {}, spec.matrices(layer)
        for name, modules in modules_of(layer).items():
            if is_fp8(index, modules):
                formats[name] = FP8_BLOCKS
                sizes = (*spec.parts(layer, name), shapes[name][-1])
                if uneven := next((size for size in sizes if size % BLOCK), None):
                    raise scheme.error("weight_block_size", f"a matrix has a side of {uneven}")
        return replace(layer, formats=formats)

    layers = tuple(with_formats(*each) for each in enumerate(spec.layers))
    return replace(spec, layers=layers, quantization="stored")


def _by_layer(modules: Iterable[str]) -> dict[int, set[str]]:
    """Those of the language model's layers, named from within their layer."""
    found: dict[int, set[str]] = {}
    for match in filter(None, map(_IN_A_LAYER.fullmatch, modules)):
        found.setdefault(int(match[1]), set()).add(match[2])
    return found
