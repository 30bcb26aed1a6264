"""An EAGLE head in North's format, built from transformers' layers.

It shares no code with the server, so it is both what gets trained and the tests' reference. It
follows the usual convention: entry i joins hidden state i with token i + 1, and stands at i.
"""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.models.cohere2_moe import Cohere2MoeConfig, Cohere2MoeModel

FORMAT = {
    "architectures": ["EagleCohereForCausalLM"],
    "norm_type": "rms_norm",
    "transformer_block_type": "parallel",
    "position_embedding_type": "rope_gptj",
    "use_qk_norm": False,
}


class EagleHead(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config = config
        sizes = {name: value for name, value in config.items() if name not in FORMAT}
        sizes |= {"vocab_size": 1, "pad_token_id": None, "bos_token_id": 0, "eos_token_id": 0}
        sizes["mlp_layer_types"] = ["dense"] * config["num_hidden_layers"]
        sizes["prefix_dense_intermediate_size"] = config["intermediate_size"]
        self.model: Any = Cohere2MoeModel(Cohere2MoeConfig(**sizes))
        self.model.embed_tokens = None
        self.model.fc = nn.Linear(2 * config["hidden_size"], config["hidden_size"])
        for layer in self.model.layers:
            mlp = layer.mlp
            for linear in (layer.self_attn.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj):
                linear.bias = nn.Parameter(torch.zeros(linear.out_features))

    @staticmethod
    def load(folder: Path) -> "EagleHead":
        head = EagleHead(json.loads(Path(folder, "config.json").read_bytes()))
        head.load_state_dict(load_file(Path(folder, "model.safetensors")))
        return head.eval()

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        Path(folder, "config.json").write_text(json.dumps(self.config, indent=2))
        save_file(self.state_dict(), folder / "model.safetensors")

    def forward(self, next_embeddings: Tensor, hidden: Tensor) -> Tensor:
        """Both are `[sequence, entry, value]`, and so is the guess at each next hidden state."""
        inputs = self.model.fc(torch.cat([next_embeddings, hidden], -1))
        guessed: Tensor = self.model(inputs_embeds=inputs, use_cache=False).last_hidden_state
        return guessed

    @torch.no_grad()
    def chain(self, target: Any, tokens: list[int], hidden: Tensor, count: int) -> Tensor:
        """The logits of `count` greedy guesses after `tokens`, from the target's hidden states."""
        tokens, hidden, rows = list(tokens), hidden[: len(tokens) - 1], []
        for _ in range(count):
            embeddings = target.get_input_embeddings().weight[tokens[1:]]
            last = self(embeddings[None], hidden[None])[0, -1:]
            rows.append(target.lm_head(last)[0] * getattr(target.config, "logit_scale", 1))
            tokens.append(int(rows[-1].argmax()))
            hidden = torch.cat([hidden, last])
        return torch.stack(rows)
