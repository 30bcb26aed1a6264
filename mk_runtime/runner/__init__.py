"""One model on one device: its placement, its memory and its warm-up."""
