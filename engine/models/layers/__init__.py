"""The layers that every family is built from, written against the backend interface."""
