"""What transformers writes and computes. Run these through `support.checkpoints`.

A job with an `output` leaves its result in that folder.
"""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import torch

_CENTRED_NORMS = ("Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm")


def write(output, family, settings, fused_experts):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    torch.manual_seed(0)
    kind = AutoModelForImageTextToText if "vision_config" in settings else AutoModelForCausalLM
    model = kind.from_config(AutoConfig.for_model(family, **settings))
    centred = [each.weight for each in model.modules() if type(each).__name__ in _CENTRED_NORMS]
    # The default initialisation is so faint that a wrong mask or RoPE would pass unnoticed.
    for name, parameter in model.named_parameters():
        if name.endswith("dt_bias"):  # Some heads remember a few tokens, and some hundreds.
            parameter.copy_(torch.linspace(-7, -2, len(parameter)))
        elif any(parameter is weight for weight in centred):
            parameter.uniform_(-0.5, 0.5)
        elif name.endswith("bias"):
            parameter.zero_()
        elif parameter.ndim == 1:
            parameter.uniform_(0.5, 1.5)
        else:
            parameter.normal_(0, 1.5 * parameter.shape[-1] ** -0.5)
    model.save_pretrained(output, max_shard_size="500KB", save_original_format=not fused_experts)


def quantise(output, source, ignore):
    """transformers fuses experts into one parameter, which the library would skip. So it gets a
    module for each stored tensor, as in the quantisers that made the released checkpoints."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q
    from compressed_tensors.quantization.utils import calculate_qparams
    from safetensors.torch import load_file, save_file

    model = torch.nn.Module()
    for shard in Path(source).glob("*.safetensors"):
        for name, tensor in load_file(shard).items():
            *path, last, _ = name.split(".")
            parent = model
            for step in path:
                parent.add_module(step, getattr(parent, step, None) or torch.nn.Module())
                parent = getattr(parent, step)
            is_linear = tensor.ndim == 2 and last != "embed_tokens"
            leaf = torch.nn.Linear(*tensor.shape[::-1], False) if is_linear else torch.nn.Module()
            leaf.weight = torch.nn.Parameter(tensor)
            parent.add_module(last, leaf)
    scheme = q.QuantizationConfig(config_groups={"FP8_DYNAMIC": ["Linear"]}, ignore=ignore)
    q.apply_quantization_config(model, scheme)
    for module in filter(lambda each: hasattr(each, "weight_scale"), model.modules()):
        extremes = module.weight.aminmax(dim=1, keepdim=True)
        module.weight_scale.copy_(
            calculate_qparams(*extremes, module.quantization_scheme.weights)[0]
        )

    def save(name):
        (output / name).mkdir()
        shutil.copy(Path(source, "config.json"), output / name)
        tensors = model.state_dict().items()
        kept = {k: v for k, v in tensors if name == "fp8" or k.endswith(".weight")}
        save_file(kept, output / name / "model.safetensors", {"format": "pt"})

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save("fp8")
    compressor.update_config(output / "fp8")
    compressor.decompress_model(model)
    save("restored")


def quantise_blocks(output, source, kept, scale_dtype):
    """As Qwen's releases, by transformers' own quantiser and then back through its inverse."""
    from safetensors.torch import load_file, save_file
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    scheme = FineGrainedFP8Config(modules_to_not_convert=kept)
    quantiser = SimpleNamespace(quantization_config=scheme)
    torch.manual_seed(0)
    fp8, restored = {}, {}
    for shard in Path(source).glob("*.safetensors"):
        for name, tensor in load_file(shard).items():
            parts = {name: tensor}
            if "_proj" in name and not any(module in name for module in [*kept, "visual"]):
                # Blocks of unlike sizes, so that a scale in the wrong place shows.
                for axis in (-2, -1):
                    for block in tensor.split(128, axis):
                        block.mul_(torch.empty(()).uniform_(0.6, 1.4))
                parts = Fp8Quantize(quantiser).convert(parts)
            if len(parts) == 2:
                scale = name + "_scale_inv"
                parts[scale] = parts[scale].to(getattr(torch, scale_dtype))
                tensor = Fp8Dequantize(quantiser)._dequantize_one(*parts.values(), torch.float32)
            fp8, restored[name] = fp8 | parts, tensor
    config = json.loads(Path(source, "config.json").read_text())
    for name, tensors, extra in (
        ("fp8", fp8, {"quantization_config": scheme.to_dict()}),
        ("restored", restored, {}),
    ):
        (output / name).mkdir()
        (output / name / "config.json").write_text(json.dumps(config | extra))
        save_file(tensors, output / name / "model.safetensors", {"format": "pt"})


def logprobs(output, folder, sequences):
    model = _load(folder)
    rows = [model(torch.tensor([tokens])).logits[0].log_softmax(-1) for tokens in sequences]
    torch.save(rows, output / "result.pt")


def greedy(output, folder, prompts, new_tokens):
    model = _load(folder)

    def continuation(unseen):
        cache = None
        for _ in range(new_tokens):
            step = model(torch.tensor([unseen]), past_key_values=cache, use_cache=True)
            cache, unseen = step.past_key_values, [int(step.logits[0, -1].argmax())]
            yield unseen[0]

    torch.save([list(continuation(prompt)) for prompt in prompts], output / "result.pt")


def score(folder, sequences, device, dtype):
    model, scores = _load(folder, dtype).to(device), []
    for sequence in sequences:
        tokens = torch.tensor(sequence, device=device)
        rows = model(tokens[None, :-1]).logits[0].float().log_softmax(-1)
        scores.append(rows.gather(1, tokens[1:, None]).flatten().tolist())
    return scores


def _load(folder, dtype="float32"):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()
