"""The `cluster` command and its subcommands."""

from cluster.cli.app import main

__all__ = ["main"]
