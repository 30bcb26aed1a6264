"""The steps of loading a checkpoint: the hub, shards, tensor names and memory."""
