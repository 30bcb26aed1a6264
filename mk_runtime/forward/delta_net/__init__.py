"""The forward pass's Gated DeltaNet layers."""
