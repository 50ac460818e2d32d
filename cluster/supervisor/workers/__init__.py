"""Supervising the workers: where they run, how many there are, and in which role."""
