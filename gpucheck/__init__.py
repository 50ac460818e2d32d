"""`make gpu-check`: the GPU path on a real card, without Ray, a network or weights."""
