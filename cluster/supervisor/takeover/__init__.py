"""How a new supervisor takes the place of one that has died."""
