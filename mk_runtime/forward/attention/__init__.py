"""The forward pass's attention over paged KV."""
