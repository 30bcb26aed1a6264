"""The steps of loading a checkpoint: shards, tensor names and memory."""
