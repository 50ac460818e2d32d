"""Structured output: from a request's fields to a grammar that is safe to give a worker."""
