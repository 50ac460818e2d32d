"""Supervising the routers and the dispatcher. The controller knows only group.py."""
