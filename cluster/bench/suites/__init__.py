"""Measurements that start clusters of their own, from variants of one cluster file."""
