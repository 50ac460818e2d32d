"""The public Python names. Every other package is internal."""
