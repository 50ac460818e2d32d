"""The command line, the cluster file, and the Ray actors that run it all."""
