"""Model families, their checkpoints and their weights."""
