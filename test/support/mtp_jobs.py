"""Qwen's MTP layer, built from transformers' layers, and the jobs that write and run it.

It shares no code with the server, and follows the usual convention: entry i joins hidden state i
with token i + 1, and stands at i.
"""

import copy
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


class MtpLayer(torch.nn.Module):
    """Its parameters have the checkpoint's names, with experts fused."""

    def __init__(self, text_config):
        from transformers import AutoModel

        super().__init__()
        config = copy.deepcopy(text_config)
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        config.vocab_size, config.pad_token_id = 1, None
        self.mtp = mtp = AutoModel.from_config(
            config, dtype=torch.float32, experts_implementation="eager"
        )
        size, norm = config.hidden_size, type(mtp.norm)
        mtp.embed_tokens = None
        mtp.fc = torch.nn.Linear(2 * size, size, bias=False)
        mtp.pre_fc_norm_embedding = norm(size, config.rms_norm_eps)
        mtp.pre_fc_norm_hidden = norm(size, config.rms_norm_eps)
        self.eval()

    def forward(self, next_embeddings, hidden):
        mtp = self.mtp
        both = mtp.pre_fc_norm_embedding(next_embeddings), mtp.pre_fc_norm_hidden(hidden)
        return mtp(inputs_embeds=mtp.fc(torch.cat(both, -1)), use_cache=False).last_hidden_state


def add_mtp_layer(output, source):
    """A copy of a checkpoint, with a random layer."""
    from transformers import AutoConfig

    torch.manual_seed(0)
    tensors = MtpLayer(AutoConfig.from_pretrained(source).get_text_config()).state_dict()
    for tensor in tensors.values():
        if tensor.ndim == 1:
            tensor.uniform_(-0.5, 0.5)
        else:
            tensor.normal_(0, 1.5 * tensor.shape[-1] ** -0.5)
    for shard in Path(source).glob("*.safetensors"):
        tensors |= load_file(shard)
    save_file(tensors, output / "model.safetensors", {"format": "pt"})
    shutil.copy(Path(source, "config.json"), output)


def chains(folder, sequences, count):
    """For each sequence, the logits of `count` greedy guesses after it."""
    from transformers import AutoModelForCausalLM

    target = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    layer, tensors = MtpLayer(target.config), load_file(Path(folder, "model.safetensors"))
    layer.load_state_dict({k: v for k, v in tensors.items() if k.startswith("mtp.")})

    def guesses(tokens):
        hidden = target.model(torch.tensor([tokens[:-1]])).last_hidden_state
        for _ in range(count):
            last = layer(target.model.embed_tokens(torch.tensor([tokens[1:]])), hidden)[:, -1:]
            yield (logits := target.lm_head(last)[0, 0])
            tokens, hidden = [*tokens, int(logits.argmax())], torch.cat([hidden, last], 1)

    return torch.stack([torch.stack([*guesses(list(tokens))]) for tokens in sequences])
