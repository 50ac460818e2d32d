"""`make gpu-check`: the GPU path on a real GPU, without Ray, a network or weights."""
