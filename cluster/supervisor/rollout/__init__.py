"""Replacing all of a running cluster's workers: the decisions, and what carries them out."""
