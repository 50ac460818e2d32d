"""Models that give a vector or a score for each input. They run on transformers' own modules."""
