"""Clusters on paper: the real dispatcher replays a trace on workers that only take time."""
