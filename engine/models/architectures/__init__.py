"""A file for each family, which says what its config means. describe.py lists them."""
