"""A worker's blocks: its pools, its prefix cache and its checkpoints."""
