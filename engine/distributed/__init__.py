"""Collectives between the ranks of one worker."""
