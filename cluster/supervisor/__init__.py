"""The supervisor, which starts a cluster's processes and restarts those that fail."""
