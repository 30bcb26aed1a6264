"""Traces and synthetic inputs, for benchmarks and tests."""
