"""The router's connections to the workers, and what it knows of their health."""
