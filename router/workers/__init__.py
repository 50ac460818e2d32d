"""The dispatcher's connections to the workers."""
