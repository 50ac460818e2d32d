"""Real processes under load, with faults. `python -m tests.soak` runs the long form."""
