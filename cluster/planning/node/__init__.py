"""How one node's ports, cores, GPUs and memory are divided."""
