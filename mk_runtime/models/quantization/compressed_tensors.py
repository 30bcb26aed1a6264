"""Which of a model's matrices are FP8: by its compressed-tensors config, or by the flag."""

import re
from collections.abc import Callable
from dataclasses import replace

from mk_runtime.models.fields import Fields
from mk_runtime.models.quantization.modules import modules_of
from mk_runtime.models.spec import LayerSpec, ModelSpec, WeightFormat

FP8_ROWS = WeightFormat("fp8_rows", value_bytes=1, row_scale_bytes=4, quantises_inputs=True)
_EIGHT_BIT_FLOATS = {"num_bits": 8, "type": "float", "symmetric": True}


def quantised_on_load(spec: ModelSpec) -> ModelSpec:
    """Like North's FP8 release, this leaves attention, router and head as they are."""
    formats = dict.fromkeys(["gate_up", "down"], FP8_ROWS)
    layers = tuple(replace(layer, formats=formats) for layer in spec.layers)
    return spec if spec.quantization else replace(spec, layers=layers, quantization="on load")


def as_stored(spec: ModelSpec, scheme: Fields) -> ModelSpec:
    scheme.forbid("sparsity_config", "transform_config")
    if scheme.get("kv_cache_scheme"):
        kv = scheme.section("kv_cache_scheme")
        kv.choice("type", ["float"])
        kv.require(**_EIGHT_BIT_FLOATS, strategy="tensor", dynamic=False)
        spec = replace(spec, has_kv_scales=True)
    named_groups = scheme.section("config_groups")
    groups = [named_groups.section(group) for group in named_groups.names()]
    if not groups:
        if spec.has_kv_scales:
            return spec
        raise scheme.error("config_groups", "it must hold a group")
    scheme.choice("format", ["float-quantized", "naive-quantized"])
    scheme.require(quantization_status="compressed")
    fp8 = replace(FP8_ROWS, quantises_inputs=False not in [_check_group(each) for each in groups])
    targeted, ignored = [_matcher(group, "targets") for group in groups], _matcher(scheme, "ignore")

    def is_fp8(modules: list[str]) -> bool:
        found = {not ignored(each) and any(hit(each) for hit in targeted) for each in modules}
        if len(found) > 1:
            raise scheme.error("ignore", f"{modules[0]} to {modules[-1]} must have one format")
        return found.pop()

    def with_formats(index: int, layer: LayerSpec) -> LayerSpec:
        modules = {
            name: [f"model.layers.{index}.{module}" for module in within]
            for name, within in modules_of(layer).items()
        }
        return replace(layer, formats={name: fp8 for name in modules if is_fp8(modules[name])})

    layers = tuple(with_formats(*each) for each in enumerate(spec.layers))
    return replace(spec, layers=layers, quantization="stored")


def _check_group(group: Fields) -> bool:
    """Returns whether the group quantises its inputs too."""
    group.choice("format", ["float-quantized", "naive-quantized"], "float-quantized")
    group.forbid("output_activations")
    weights, inputs = group.section("weights"), group.section("input_activations")
    weights.choice("type", ["float"])
    weights.choice("strategy", ["channel"])
    weights.require(**_EIGHT_BIT_FLOATS, dynamic=False)
    if not group.get("input_activations"):
        return False
    inputs.choice("type", ["float"])
    inputs.choice("dynamic", [True])
    inputs.require(**_EIGHT_BIT_FLOATS, strategy="token")
    return True


def _matcher(fields: Fields, name: str) -> Callable[[str], bool]:
    """An entry is a module's name, its class, or `re:` and a pattern for the start of its name."""
    entries = set(fields.list_of(name, str))
    try:
        patterns = [re.compile(each[3:]) for each in entries if each.startswith("re:")]
    except (re.error, OverflowError, RecursionError) as error:
        raise fields.error(name, f"a pattern in it is not valid ({error})") from None

    def matches(module: str) -> bool:
        return module in entries or any(each.match(module) for each in patterns)

    # A multimodal checkpoint nests its language model.
    return lambda module: (
        "Linear" in entries
        or matches(module)
        or matches(module.replace("model.", "model.language_model.", 1))
    )
