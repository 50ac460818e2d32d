"""The HTTP API: its routes, and the dialects that convert to and from the internal request."""
