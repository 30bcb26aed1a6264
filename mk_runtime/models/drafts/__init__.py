"""Draft models: their configs, their fit to a target, and their weights."""
