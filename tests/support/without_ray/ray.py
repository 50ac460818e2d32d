"""Stands in for Ray in every process that a fast test starts."""

raise ImportError("a fast test must not need Ray. List it in SLOW, in tests/tiers.py")
