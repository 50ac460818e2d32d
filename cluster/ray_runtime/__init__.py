"""Ray: starting it in private, its nodes, and the actors that hold our processes."""
