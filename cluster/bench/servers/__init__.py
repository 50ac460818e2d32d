"""Finding the servers to measure, and talking to them over HTTP."""
