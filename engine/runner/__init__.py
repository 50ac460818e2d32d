"""Runs a scheduled step on a model and its KV cache."""
