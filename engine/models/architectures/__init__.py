"""A file for each architecture, which turns its config.json into layer specs.

hf_config.py has the table that lists them.
"""
