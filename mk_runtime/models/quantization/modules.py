"""The modules of a transformers checkpoint that make up each of a layer's matrices."""

from mk_runtime.models.spec import ExpertMlp, LayerSpec


def modules_of(layer: LayerSpec) -> dict[str, list[str]]:
    """Named from within the layer. Experts are listed one by one."""
    mlps = ["mlp"]
    if isinstance(layer.mlp, ExpertMlp):
        mlps = [f"mlp.experts.{expert}" for expert in range(layer.mlp.experts)]
    return {
        "qkv": [f"self_attn.{part}_proj" for part in "qkv"],
        "attention_out": ["self_attn.o_proj"],
        "gate_up": [f"{mlp}.{part}_proj" for mlp in mlps for part in ("gate", "up")],
        "down": [f"{mlp}.down_proj" for mlp in mlps],
    }
