"""Structured output: from a format to a grammar that is safe to give a worker."""
