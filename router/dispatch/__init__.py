"""Follows each request from its arrival to its last token, through any failures."""
