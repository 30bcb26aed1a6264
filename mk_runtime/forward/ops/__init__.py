"""The rest of a layer, in plain PyTorch and in fused Triton kernels."""
