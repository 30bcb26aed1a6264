"""Drafters, and the choice of each draft's length."""
