"""The `cpu` backend: native kernels, and a step replayed by one native call."""
