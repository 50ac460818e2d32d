"""Weight formats, and the checkpoint layouts that are read into them. Start at layouts.py."""
