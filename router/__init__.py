"""The HTTP API, and each request's way through the workers."""
