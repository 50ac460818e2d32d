"""From the images that a chat names to their checked files."""
