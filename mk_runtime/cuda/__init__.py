"""What this machine has of CUDA: the driver and the toolkit. Nothing here imports torch."""
