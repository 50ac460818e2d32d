"""Tests that use a whole cluster through HTTP and the command line."""
