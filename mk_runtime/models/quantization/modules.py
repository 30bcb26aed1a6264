"""The modules of a transformers checkpoint that make up each of a layer's matrices."""

from mk_runtime.models.spec import DeltaNet, ExpertMlp, LayerSpec


def modules_of(layer: LayerSpec) -> dict[str, list[str]]:
    """Named from within the layer. Experts are listed one by one."""
    *inputs, output = mixer_modules(layer)
    modules = {"qkv": inputs, "attention_out": [output]}
    mlps = {"": ["mlp"]}
    if isinstance(layer.mlp, ExpertMlp):
        mlps = {"": [f"mlp.experts.{expert}" for expert in range(layer.mlp.experts)]}
        if layer.mlp.shared_width:
            mlps["shared_"] = ["mlp.shared_expert"]
    for kind, names in mlps.items():
        modules[f"{kind}gate_up"] = [f"{n}.{part}_proj" for n in names for part in ("gate", "up")]
        modules[f"{kind}down"] = [f"{name}.down_proj" for name in names]
    return modules


def mixer_modules(layer: LayerSpec) -> list[str]:
    """Those of its `projections`, and then that of its output."""
    if isinstance(layer.mixer, DeltaNet):
        return [f"linear_attn.{name}" for name in ("in_proj_qkv", "in_proj_z", "out_proj")]
    return [f"self_attn.{part}_proj" for part in "qkvo"]


def spellings(module: str) -> set[str]:
    """Its name, those of the modules around it, and for an expert that of the fused tensor."""
    steps = module.split(".")
    names = {".".join(steps[:count]) for count in range(len(steps) + 1)}
    if "experts" in steps:
        names.add("mlp.experts.down_proj" if "down_proj" in steps else "mlp.experts.gate_up_proj")
    return names
