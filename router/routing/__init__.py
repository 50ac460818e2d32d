"""Chooses the workers of a request, by what they cache and how busy they are."""
