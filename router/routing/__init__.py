"""Chooses a request's workers, by their caches and their load."""
