"""Readers of published traces. `formats.read_trace` turns a file into requests."""
