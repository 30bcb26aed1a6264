"""From logits to tokens and logprobs, in PyTorch. csrc/sampler does the same on the GPU."""
