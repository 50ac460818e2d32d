"""The supervisor's side of `cluster apply`, up to replacing all of the workers."""
