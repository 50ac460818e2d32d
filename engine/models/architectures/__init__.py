"""A file for each architecture, which turns its config.json into layer specs.

native_config.py has the table that lists them.
"""
