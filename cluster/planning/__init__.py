"""Turns a cluster file and the facts of its hosts into each process's settings."""
