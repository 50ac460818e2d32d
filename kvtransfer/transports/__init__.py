"""How a frame's bytes travel."""
