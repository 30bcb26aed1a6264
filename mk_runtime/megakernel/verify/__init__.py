"""Proves schedules correct, and runs them in PyTorch. Serving needs none of it."""
