"""What one host has, and the processes that run on it."""
