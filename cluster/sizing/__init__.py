"""Sizes a cluster by simulation: the real dispatcher replays a trace on simulated workers."""
