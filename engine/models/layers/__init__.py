"""The layers that every architecture is built from, written against the backend interface."""
