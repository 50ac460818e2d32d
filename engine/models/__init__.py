"""Models: their specs, their checkpoints and their layers. Start at spec/ and decoder.py."""
