"""A worker's process: its loop, its threads and its ranks."""
